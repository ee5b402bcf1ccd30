"""`compare`: one run or method less another, on the clips that both scored."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial

from tmask_cache.errors import UserError, some
from tmask_cache.report.methods import splits_of
from tmask_cache.report.study import Saved
from tmask_cache.runs.centring import centred_predictions
from tmask_cache.runs.current import Present
from tmask_cache.runs.outcomes import Outcomes
from tmask_cache.runs.pooling import Difference, Pool, caution, with_shared_seeds
from tmask_cache.runs.record import RECORD, Run, load_run, run_workspace
from tmask_cache.system.command_line import command_line
from tmask_cache.system.files import PathLike, user_path
from tmask_cache.system.records import result
from tmask_cache.workspace import Workspace


class Gap(Difference):
    """In percentage points. `a` and `b` are the two sides' own scores on the shared clips."""

    a: float
    b: float


@result
class Gaps:
    balanced: Gap
    top1: Gap
    views: list[str]
    clips: int
    by_person: dict[str, float]
    """Each test person's difference in balanced accuracy."""


@result
class Side:
    name: str
    runs: list[str]


@result
class Comparison:
    """A less B: above 0, A is better."""

    a: Side
    b: Side
    trained_view: Gaps | None
    """On the views that both were trained on, together."""
    cross_view: Gaps | None
    """The mean over the views that neither was trained on."""
    views: dict[str, Gaps]
    notes: list[str]


@dataclass(frozen=True)
class _Found:
    name: str
    runs: list[Run]
    notes: list[str]


def compare_runs(
    a: PathLike, b: PathLike, workspace: PathLike | None = None, *, runs: str | None = None, centre: bool = False
) -> Comparison:
    """The paired difference A less B, with its 95% interval over people.

    Each is a run, or a pattern that fits one method, whose folds and seeds are pooled. The pattern `runs` narrows
    both. With `centre`, A's logits are centred on each view first.
    """
    first, second = _seeded_alike(_sides(a, b, workspace, runs))
    _check(first, second)
    pools = Pool.aligned(first.runs, second.runs, _centred if centre else Outcomes.read, Outcomes.read)
    if pools is None:
        raise UserError(
            f"{first.name} and {second.name} have no test clip in common, so they cannot be paired. Score both on the "
            "same views with `tmask-cache evaluate RUN`."
        )
    trained = [set(side.runs[0].identity.train_view) for side in (first, second)]
    in_order = dict.fromkeys(view for run in first.runs if run.test for view in run.test.views)
    gaps, views = partial(_gaps, *pools, pools[0] - pools[1]), [view for view in in_order if view in pools[0].views]
    by_view = {view: found for view in views if (found := gaps([view], together=False))}
    both = gaps([view for view in views if view in trained[0] & trained[1]], together=True)
    neither = gaps([view for view in views if view not in trained[0] | trained[1]], together=False)

    notes = [*first.notes, *second.notes]
    notes += [note for side in (first, second) for note in _notes(side, len(pools[0].table))]
    if either := [view for view in views if view in trained[0] ^ trained[1]]:
        notes.append(f"Only one of the two was trained on {some(either)}, so neither mean includes that.")
    notes += ["A is centred on each view's unlabelled test clips. This is not the paper's protocol."] * centre
    notes.append(caution(found.balanced for found in (both, neither, *by_view.values()) if found))
    sides = (Side(side.name, [run.name for run in side.runs]) for side in (first, second))
    return Comparison(next(sides), next(sides), both, neither, by_view, list(dict.fromkeys(filter(None, notes))))


def _centred(run: Run) -> Outcomes:
    return Outcomes.of(centred_predictions(run), run.classes)


def _gaps(ours: Pool, theirs: Pool, gains: Pool, views: Sequence[str], together: bool) -> Gaps | None:
    def gap(metric: str) -> Gap:
        a, b = (pool.score(views, metric, together) for pool in (ours, theirs))
        return Gap(**gains.difference(views, metric, together).model_dump(), a=a, b=b)

    if not views:
        return None
    clips, by_person = int(gains.within(views).sum()), gains.by_person(views, "balanced", together)
    return Gaps(gap("balanced"), gap("top1"), list(views), clips, by_person)


def _sides(a: PathLike, b: PathLike, workspace: PathLike | None, among: str | None) -> list[_Found]:
    def is_run(given: PathLike) -> bool:
        if not isinstance(given, str):
            return True
        # A pattern may be too long for a file's name, which pathlib would raise.
        return any(os.path.exists(f / RECORD) for f in (user_path(given), Workspace(workspace).runs / given))  # noqa: PTH110

    runs = {n: load_run(given, workspace) for n, given in enumerate((a, b)) if is_run(given)}
    homes = {n: run_workspace(run, workspace) for n, run in runs.items()}
    present = cache(lambda root: Present(Workspace(root)))
    saved = cache(lambda: Saved(next(iter(homes.values()), Workspace(workspace))))
    return [
        _run(runs[n], present(homes[n].root)) if n in runs else _method(saved(), str(given), among)
        for n, given in enumerate((a, b))
    ]


def _seeded_alike(sides: list[_Found]) -> Iterator[_Found]:
    for side, kept in zip(sides, with_shared_seeds(*(side.runs for side in sides)), strict=True):
        dropped = len(side.runs) - len(kept)
        note = f"Only the seeds that both have count, which leaves out {dropped:,} of the runs of {side.name}."
        yield _Found(side.name, kept, side.notes + [note] * bool(dropped))


def _run(run: Run, present: Present) -> _Found:
    if run.test is None:
        remedy = "It diverged." if run.status == "diverged" else f"Run `{command_line('evaluate', run.folder)}`."
        raise UserError(f"The run {run.name} has no test scores to compare. {remedy}")
    present.require(run)
    return _Found(run.name, [run], [])


def _method(saved: Saved, pattern: str, among: str | None) -> _Found:
    names = saved.named(pattern)
    if among and not (names := names & saved.named(among)):
        raise UserError(f"No run fits both {pattern!r} and --runs {among!r}. Change one of them.")
    records = saved.records(names)
    if len(records.methods) > 1:
        raise UserError(
            f"{pattern!r} fits {len(records.methods):,} methods, and one is needed. Give one of these patterns, or "
            f"narrow both sides with --runs:{saved.listed(records.methods)}"
        )
    (method,) = records.methods
    titles = (whole.title for whole in saved.all.methods if method.first.name in {r.name for r in whole.candidates})
    name = f"{next(titles, method.title)}; trained on {', '.join(method.identity.train_view)}"
    return _Found(name, method.runs, [f"Left out: {run}. {why}" for run, why in records.unused.items()])


def _check(first: _Found, second: _Found) -> None:
    tasks = [side.runs[0].identity.task for side in (first, second)]
    if tasks[0] != tasks[1]:
        raise UserError(
            f"{first.name} is for the task {tasks[0]}, and {second.name} for {tasks[1]}. Different labels cannot be "
            "paired. Give two of one task."
        )
    shared = [(x, y) for x in first.runs for y in second.runs if x.identity.split == y.identity.split]
    if not shared:
        raise UserError(
            f"{first.name} ran on split {splits_of(first.runs)}, and {second.name} on split {splits_of(second.runs)}. "
            "They were tested on other clips, and cannot be paired. Train one of them on the other's split."
        )
    for x, y in shared:
        if changed := [view for view in x.manifest if y.manifest.get(view, x.manifest[view]) != x.manifest[view]]:
            raise UserError(
                f"{x.name} and {y.name} were made from different annotations of {some(changed)}, and cannot be "
                "paired. Give two of one workspace."
            )


def _notes(side: _Found, paired: int) -> list[str]:
    scored = {r.identity.split: sum(view.clips for view in r.test.views.values()) for r in side.runs if r.test}
    notes = []
    if (clips := sum(scored.values())) > paired:
        notes.append(f"Of the {clips:,} test clips of {side.name}, the other scored {paired:,}. Only those count.")
    if adapted := side.runs[0].identity.adapted_view:
        notes.append(f"{side.name} saw unlabelled footage of {some(adapted)}. This is not the paper's protocol.")
    return notes
