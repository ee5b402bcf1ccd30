"""Which saved runs a report may use, and why it leaves each of the others out."""

from collections.abc import Sequence

from tmask_cache.errors import UserError
from tmask_cache.manifest.clips import Manifest
from tmask_cache.report.methods import at_any_layer, grouped, method_key
from tmask_cache.report.suggestions import cache_of, in_workspace, suggested
from tmask_cache.runs.current import Present
from tmask_cache.runs.options import extract_commands
from tmask_cache.runs.record import PREDICTIONS, RECORD, Run, read_run
from tmask_cache.system.files import digest
from tmask_cache.transdarc.record import read_calibration, read_embedding_sample
from tmask_cache.workspace import Workspace

_AGAIN = "Repeat the command that made it."


def sound_runs(present: Present) -> tuple[list[Run], dict[str, str]]:
    """The runs that are whole and current, and by name what is wrong with each of the others."""
    workspace, runs, unused = present.workspace, [], {}
    for file in sorted(workspace.runs.glob(f"*/{RECORD}")):
        try:
            run = read_run(file.parent)
            if cause := present.outdated(run):
                unused[run.name] = f"Outdated: {in_workspace(workspace, cause)}"
                continue
            if run.awaits_scores:
                unused[run.name] = f"Trained but not yet scored. {_AGAIN}"
                continue
            # The first release's files have no checksums to go by, so they are read in full.
            if run.test:
                run.predictions([] if PREDICTIONS in run.checksums else None), run.mask_frequency()
            if run.test and run.kind == "calibrated":
                read_calibration(run), read_embedding_sample(run)
            runs.append(run)
        except (UserError, OSError, ValueError) as error:
            unused[file.parent.name] = f"Damaged: {in_workspace(workspace, str(error))}"
    return runs, unused


def comparable(runs: Sequence[Run], workspace: Workspace, manifest: Manifest) -> tuple[list[Run], dict[str, str]]:
    """The runs that may be averaged, and why the others may not. Diverged runs are in both, as they rule values out."""
    firsts: dict[str, Run] = {}
    kept, unused = [], {}

    def first(run: Run, *key: object) -> Run:
        return firsts.setdefault(digest(key), run)

    for run in _by_precedence(runs):
        seeds = run.identity.method("seed")
        if (newer := first(run, "code", method_key(run, "cache"), at_any_layer(run))).code != run.code:
            unused[run.name] = f"Superseded by {newer.name}, whose probe or mask has other code. {_AGAIN}"
        elif (newer := first(run, "settings", run.identity.method())) is not run:
            unused[run.name] = f"Superseded by {newer.name}, which has the same settings."
        elif (newer := first(run, "seeds", seeds)).training_data != run.training_data:
            unused[run.name] = f"Not averaged with the later {newer.name}, which had other training videos. {_AGAIN}"
        elif newer.tau != run.tau:
            unused[run.name] = f"Not averaged with the later {newer.name}, whose tau was fitted anew. {_AGAIN}"
        else:
            kept.append(run)
    for run in sorted(kept, key=_clips_scored, reverse=True):
        remedy = f"Run {suggested(workspace, 'evaluate', run.name)}." if run.cache_fingerprint else _AGAIN
        if run.status == "diverged":
            unused[run.name] = "Diverged. Its values of the tuned settings are not chosen for any seed."
        elif run.test is None:
            extract = in_workspace(workspace, extract_commands(workspace, manifest, cache_of(workspace, run), run))
            unused[run.name] = f"Not scored on test clips. Run {extract}. {remedy}"
        elif _tested(wider := first(run, "clips", run.identity.method("seed"))) != _tested(run):
            unused[run.name] = f"Not averaged with {wider.name}, which was scored on other clips. {remedy}"
    return [run for run in reversed(kept) if run.name not in unused or run.status == "diverged"], unused


def _by_precedence(runs: Sequence[Run]) -> list[Run]:
    """The newest first; but of one training that was repeated to score other views, the run with most clips first.

    Which views were asked for does not make another method, so that setting is dropped.
    """

    def training(run: Run) -> str:
        return digest([run.identity.method(), run.training_data, run.tau, run.code, run.cache_fingerprint or run.name])

    newest = sorted(runs, key=lambda run: run.finished, reverse=True)
    plain = (run.model_copy(update={"settings": run.settings | {"test_view": []}}) for run in newest)
    return [run for same in grouped(plain, training).values() for run in sorted(same, key=_clips_scored, reverse=True)]


def _clips_scored(run: Run) -> int:
    return sum(scores.clips for scores in run.test.views.values()) if run.test else 0


def _tested(run: Run) -> tuple[str | None, int]:
    return run.test_data, _clips_scored(run)
