"""`report`, `paper` and `demo`."""

from collections import Counter
from typing import TYPE_CHECKING, Annotated

import typer

import tmask_cache
from tmask_cache.cli import show
from tmask_cache.cli.command import DryRun, Outcome, command
from tmask_cache.cli.sweeping import Seeds, Tensorboard, seed_list, show_summary
from tmask_cache.commands.paper_settings import StudySettings
from tmask_cache.parallel.cluster import Cluster
from tmask_cache.settings import ALL_SPLITS, Compute

if TYPE_CHECKING:
    from tmask_cache.commands.paper import Study
    from tmask_cache.commands.paper_baselines import Cost

app = typer.Typer()

_GPU_FLOPS = 100e12
Out = Annotated[str | None, typer.Option(metavar="FOLDER", help="Where to write. Default: the workspace's report/.")]
Runs = Annotated[
    list[str] | None,
    typer.Option(metavar="PATTERN", help="Only these runs, as in tempo, 'step-*' or layer=8,split=0; repeatable."),
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Also replace files that the report did not write.")]


@command(app, "report")
def report(workspace: str | None, runs: Runs = None, out: Out = None, overwrite: Overwrite = False) -> Outcome:
    """Write one HTML page on the saved runs, with each table as CSV and LaTeX and each figure as PDF."""
    written = tmask_cache.build_report(workspace, out=out, overwrite=overwrite, runs=runs or ())

    def text() -> None:
        if written.unused_runs:
            print(f"Runs that could not be used: {len(written.unused_runs):,}. The report says why.")
        print(f"Report: {written.page}")

    return Outcome(written, text)


def _show_study(study: "Study") -> None:
    from tmask_cache.sweep.summary import Summaries

    show_summary(Summaries(study.runs))
    print(f"Report: {study.page}")


def _show_cost(cost: "Cost") -> None:
    def amounts(flops: float | None) -> list[str]:
        return ["?", "?"] if flops is None else [f"{flops / 1e15:,.3g}", f"{flops / _GPU_FLOPS / 3600:,.2f}"]

    print(f"Of that, the pixel cache takes up to {cost.pixel_bytes / 1e9:,.2f} GB. The networks still to train:")
    rows = [[one.method, one.backbone, one.runs, *amounts(one.flops)] for one in cost.networks]
    total = ["all", "", sum(one.runs for one in cost.networks), *amounts(cost.flops)]
    show.table(["method", "backbone", "runs", "PFLOP", "GPU hours"], [*rows, total], names=2)
    print(
        f"Hours are at a steady {_GPU_FLOPS / 1e12:g} TFLOP/s. `tmask-cache bench --only finetune` times this machine."
    )


@command(app, "paper")
def paper(
    settings: StudySettings,
    compute: Cluster,
    workspace: str | None,
    seeds: Seeds = None,
    out: Out = None,
    overwrite: Overwrite = False,
    dry_run: DryRun = False,
    tensorboard: Tensorboard = False,
) -> Outcome:
    """Run the T-Mask study: extract what it needs, train its pipelines and write the report."""
    study = tmask_cache.run_paper(
        settings,
        workspace,
        compute,
        seeds=seed_list(seeds),
        dry_run=dry_run,
        out=out,
        overwrite=overwrite,
        tensorboard=tensorboard,
    )

    def plan() -> None:
        at_most = "At most " if settings.splits == ALL_SPLITS else ""
        print(f"{at_most}{study.frames:,} frames to encode, {study.bytes / 1e9:,.2f} GB.")
        counts = Counter((run.settings["backbone"], run.status) for run in study.runs)
        show.table(["backbone", "status", "runs"], ([*key, count] for key, count in counts.items()), names=2)
        if study.baselines:
            _show_cost(study.baselines)

    return Outcome(study, plan if dry_run else lambda: _show_study(study))


@command(app, "demo")
def demo(compute: Compute, workspace: str | None) -> Outcome:
    """Run a small study with DINOv2-S on a synthetic cabin, in ./demo-workspace unless --workspace is given."""
    study = tmask_cache.run_demo(workspace, compute)
    return Outcome(study, lambda: _show_study(study))
