"""A workspace's saved runs as experiments: all of them, or those that a user selects."""

import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from tmask_cache.errors import UserError, some
from tmask_cache.manifest.clips import Manifest
from tmask_cache.report.experiment import Experiment
from tmask_cache.report.matrix import Matrix, matrices, told_by
from tmask_cache.report.methods import Method, grouped
from tmask_cache.report.patterns import Names, patterns_for
from tmask_cache.report.records import comparable, sound_runs
from tmask_cache.report.suggestions import suggested
from tmask_cache.runs.current import Present
from tmask_cache.runs.record import Run, read_run
from tmask_cache.workspace import Workspace

_NO_CHOICE = "Its method has several tuned values, and no validation clips to choose by."
_MOST_LISTED = 30


@dataclass(frozen=True)
class Records:
    manifest: Manifest
    experiments: list[Experiment]
    unused: dict[str, str]
    """Why each of these runs is in no table."""

    @property
    def methods(self) -> list[Method]:
        return [method for experiment in self.experiments for method in (*experiment.methods, *experiment.adapted)]

    @cached_property
    def across_cameras(self) -> list[tuple[list[Matrix], list[Experiment]]]:
        """For each task that has any: its matrices, and the experiments that they stand for."""
        tasks = grouped(self.experiments, lambda experiment: experiment.task).values()
        return [(found, told_by(found, same)) for same in tasks if (found := matrices(same))]

    @property
    def with_chapters(self) -> list[Experiment]:
        return [one for one in self.experiments if not any(one in told for _, told in self.across_cameras)]


class Saved:
    """Every run of a workspace, read and checked once."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace, present = workspace, Present(workspace)
        self.manifest, (self._sound, self._unsound) = present.manifest, sound_runs(present)
        if not self._sound and not self._unsound:
            raise UserError(
                f"{workspace.root} has no finished run to report on. Make one with train-probe or paper. "
                f"{suggested(workspace, 'info')} shows what is ready."
            )

    def named(self, pattern: str) -> set[str]:
        if names := self._names.select(pattern):
            return names
        raise UserError(f"No run in {self.workspace.root} fits {pattern!r}. There are:{self.listed(self.all.methods)}")

    def listed(self, methods: Sequence[Method]) -> str:
        """A line for each, with a pattern that names it alone, and its label in the report."""
        titles = {run.name: method.title for method in self.all.methods for run in method.candidates}
        rivals = {run.name for method in methods for run in method.candidates}
        others = [method for method in self.all.methods if not rivals & {run.name for run in method.candidates}]
        patterns = patterns_for(methods[:_MOST_LISTED], [*methods, *others])
        lines = [
            f"{shlex.quote(p)}    {titles.get(m.first.name, m.title)}" for p, m in zip(patterns, methods, strict=False)
        ]
        return "\n  " + (some([*lines, *methods[_MOST_LISTED:]], _MOST_LISTED, "\n  ") or "none that can be used")

    def records(self, names: set[str] | None = None) -> Records:
        records = self.all if names is None else self._gathered(names)
        if not records.experiments:
            reasons = some((f"{name}: {reason}" for name, reason in records.unused.items()), separator="\n  ")
            which = "run" if names is None else "such run"
            raise UserError(f"No {which} in {self.workspace.root} can be reported on:\n  {reasons}")
        return records

    @cached_property
    def all(self) -> Records:
        return self._gathered({*self._unsound, *(run.name for run in self._sound)})

    @cached_property
    def _names(self) -> Names:
        runs: list[Run] = list(self._sound)
        for name in self._unsound:
            with suppress(UserError, OSError):
                runs.append(read_run(self.workspace.runs / name))
        return Names(runs, self.all.methods)

    def _gathered(self, names: set[str]) -> Records:
        runs, unused = comparable([run for run in self._sound if run.name in names], self.workspace, self.manifest)
        groups = grouped(runs, lambda run: (run.identity.task, tuple(sorted(run.identity.train_view))))
        order = sorted(groups, key=lambda key: (key[0] != self.manifest.default_task, key))
        experiments = [Experiment(self.workspace, self.manifest, groups[key], self._sound) for key in order]
        records = Records(self.manifest, [e for e in experiments if e.methods or e.adapted], {})
        used = {run.name for method in records.methods for run in method.candidates}
        for run in (run for run in runs if run.name not in used):
            unused.setdefault(run.name, "Its settings diverged on another seed." if run.validation else _NO_CHOICE)
        records.unused.update(sorted(({n: why for n, why in self._unsound.items() if n in names} | unused).items()))
        return records


def read_records(workspace: Workspace, patterns: Sequence[str] = ()) -> Records:
    """Of the runs that fit any of the patterns; without any, of all."""
    saved = Saved(workspace)
    return saved.records(set().union(*map(saved.named, patterns)) if patterns else None)
