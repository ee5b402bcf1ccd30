"""One method trained on several choices of views: the train-by-test matrix, and its means."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tmask_cache.report.experiment import Experiment, estimated, validation
from tmask_cache.report.methods import Method, alike, gather
from tmask_cache.report.render.document import Number
from tmask_cache.runs.pooling import Pool
from tmask_cache.runs.record import Run


@dataclass(frozen=True, eq=False)
class Row:
    name: str
    experiment: Experiment
    method: Method
    """With the splits and seeds that every row has."""

    @property
    def trained(self) -> list[str]:
        return self.experiment.train_views

    def scored(self, view: str) -> bool:
        return all(run.test and view in run.test.views for run in self.method.runs)


@dataclass(frozen=True, eq=False)
class Matrix:
    setup: str
    name: str
    rows: list[Row]
    views: list[str]
    """Those that were scored."""

    @property
    def title(self) -> str:
        return f"{self.name}; {self.setup}"

    @property
    def singles(self) -> list[Row]:
        return [row for row in self.rows if len(row.trained) == 1]

    @cached_property
    def protocols(self) -> dict[str, dict[str, list[Row]]]:
        """For each mean and test view, the rows that it averages."""
        cameras = {view for row in self.rows for view in row.trained}
        found = {
            "Same camera": {v: [row for row in self.singles if row.trained == [v]] for v in self.views},
            "Another camera": {v: [row for row in self.singles if row.trained != [v]] for v in self.views},
            "Leave one camera out": {
                v: [row for row in self.rows if v in cameras and {*row.trained} == cameras - {v}] for v in self.views
            },
        }
        scored = {
            name: {view: kept for view, rows in by_view.items() if (kept := [r for r in rows if r.scored(view)])}
            for name, by_view in found.items()
        }
        # With two cameras, leaving one out is training on the other.
        return {name: rows for name, rows in scored.items() if rows and (len(cameras) > 2 or "out" not in name)}

    @cached_property
    def _pools(self) -> dict[str, Pool]:
        """The rows that share a test view are averaged for each clip, as seeds are, so each person counts once."""

        def of_view(view: str, rows: list[Row]) -> Pool:
            outcomes = {run.name: row.experiment.outcomes(run) for row in rows for run in row.method.runs}
            runs = (run for row in rows for run in row.method.runs)
            return Pool.of_runs(runs, lambda run: outcomes[run.name].of_view(view))

        return {name: Pool.joined([of_view(*e) for e in by_view.items()]) for name, by_view in self.protocols.items()}

    def mean(self, protocol: str, metric: str = "balanced", view: str | None = None) -> Number | None:
        """Over the test views, or for one of them."""
        views = [name for name in self.protocols.get(protocol, ()) if view in (None, name)]
        return estimated(self._pools[protocol].accuracy(views, metric)) if views else None

    @property
    def validated(self) -> float:
        score = validation([run for row in self.rows for run in row.method.runs], "balanced")
        return score.value if score else 0


def _place(run: Run) -> tuple[int | None, int]:
    return run.identity.split, run.identity.seed


def _on_shared_places(methods: Sequence[Method]) -> dict[Method, Method]:
    """Each cut down to the splits and seeds that all have. A row that is in no mean never cuts the others down."""
    cameras = len({view for method in methods for view in method.identity.train_view})
    averaged = [method for method in methods if len(method.identity.train_view) in (1, cameras - 1)]
    deciding = averaged if len(averaged) > 1 else methods
    places = set.intersection(*({*map(_place, method.runs)} for method in deciding))
    cut = {method: [run for run in method.runs if _place(run) in places] for method in methods}
    return {method: replace(method, runs=runs) for method, runs in cut.items() if runs and len(runs) == len(places)}


def matrices(experiments: Sequence[Experiment]) -> list[Matrix]:
    """Among the experiments of one task."""
    homes = {method: experiment for experiment in experiments for method in experiment.headline}
    found: dict[str, list[Method]] = {}
    for methods in alike(homes, lambda method: method.first, "train_view"):
        if len(shared := _on_shared_places(methods)) > 1:
            homes |= {cut: homes[method] for method, cut in shared.items()}
            rows = list(shared.values())
            found[rows[0].first.name] = rows
    # Named anew, since a chapter's names tell its methods only from each other.
    named = gather([run for first, *_ in found.values() for run in first.runs])
    return [_matrix(method, {m: homes[m] for m in found[method.first.name]}) for method in named]


def _matrix(named: Method, homes: dict[Method, Experiment]) -> Matrix:
    order = next(iter(homes.values())).manifest.views
    cameras = [view for view in order if any(view in experiment.train_views for experiment in homes.values())]

    def row(method: Method, experiment: Experiment) -> Row:
        trained, others = experiment.train_views, [view for view in cameras if view not in experiment.train_views]
        name = f"all but {others[0]}" if len(others) == 1 and len(trained) > 1 else ", ".join(trained)
        return Row(name, experiment, replace(method, facts=named.facts, name=f"{named.name}, trained on {name}"))

    def place(row: Row) -> tuple[int, list[int]]:
        told = row.trained if len(row.trained) == 1 else [view for view in cameras if view not in row.trained]
        return len(row.trained), [order.index(view) for view in told]

    rows = sorted((row(*entry) for entry in homes.items()), key=place)
    return Matrix(named.setup, named.name, rows, [view for view in order if any(row.scored(view) for row in rows)])


def told_by(found: Sequence[Matrix], experiments: Sequence[Experiment]) -> list[Experiment]:
    """Those that need no chapter of their own, because a sweep over the cameras holds all their runs."""
    swept = (matrix for matrix in found if len(matrix.singles) >= min(3, len(experiments[0].manifest.views)))
    held = {run.name for matrix in swept for row in matrix.rows for run in row.method.runs}
    return [
        experiment
        for experiment in experiments
        if all(run.name in held for method in (*experiment.methods, *experiment.adapted) for run in method.runs)
        # Two chapters are no burden, and they compare their methods in full.
        and (len(experiments) > 2 or len(experiment.methods) == 1)
    ]
