"""`bench`."""

from typing import Annotated

import typer

import tmask_cache
from tmask_cache.cli import show
from tmask_cache.cli.command import Outcome, command
from tmask_cache.settings import Compute

app = typer.Typer()


@command(app, "bench")
def bench(
    workspace: str | None,
    only: Annotated[
        list[str] | None,
        typer.Option(help="training, extraction, decoding, reading, finetune, predict or commands; repeatable."),
    ] = None,
    device: Annotated[str, typer.Option(help=Compute.model_fields["device"].description)] = "auto",
    repeats: Annotated[
        int | None, typer.Option(min=1, help="Runs to take the median of. Default: 3, or 1 with --quick.")
    ] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Only the rows that show whether a GPU is well used.")] = False,
    small: Annotated[bool, typer.Option("--small", help="Toy sizes, to check that it runs.")] = False,
) -> Outcome:
    """Time this tool beside its baselines, on this machine."""
    found = tmask_cache.run_bench(workspace, only=only or (), device=device, repeats=repeats, small=small, quick=quick)

    def number(value: float | None) -> str:
        return "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"

    def text() -> None:
        print(", ".join(f"{name} {value}" for name, value in found.machine.items()))
        show.table(["ceiling", ""], ([name, number(value)] for name, value in found.ceilings.items()))
        print()
        rows = ([r.work, r.baseline_is, r.unit, *map(number, (r.ours, r.baseline, r.speed_up))] for r in found.rows)
        show.table(["work", "baseline", "unit", "ours", "baseline", "times faster"], rows, names=3)

    return Outcome(found, text)
