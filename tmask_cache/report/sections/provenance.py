"""How each figure was made, and which runs were left out."""

from collections.abc import Iterator, Sequence

from tmask_cache.report.methods import Method, grouped, in_order, listed
from tmask_cache.report.render.document import Block, Cell, Number, Table
from tmask_cache.runs.identity import TUNED
from tmask_cache.runs.record import Run


def provenance_section(all_methods: Sequence[Method]) -> Iterator[Block]:
    setups = grouped(all_methods, lambda method: method.setup)
    if excluded := [(setup, *row) for setup, methods in setups.items() for row in _excluded(methods)]:
        columns = ["Setup", "Split", "Part", "View", "Clips"]
        yield Table("excluded-clips", "Clips not used as annotated", "By setup.", columns, excluded)
    else:
        yield "No clip was left out or trimmed."
    yield Table(
        "settings",
        "Settings, caches and versions",
        "Every value that occurs among a setup's runs.",
        ["Setup", "Name", "Value"],
        [[setup, *row] for setup, methods in setups.items() for row in _facts(methods)],
        folded=True,
    )
    yield Table(
        "runs",
        "Runs",
        "Validation is balanced accuracy in percent. Chosen runs have their method's best values on validation clips.",
        ["Method", "Run", "Split", "Seed", "Tuned values", "tau", "Epoch kept", "Validation", "Chosen"],
        [_run_row(method, run) for method in all_methods for run in in_order(method.candidates)],
        folded=True,
    )


def _run_row(method: Method, run: Run) -> list[Cell]:
    tuned = [f"{k} {listed(v)}" for k, v in run.identity.recorded().items() if k in TUNED and v is not None]
    return [
        method.title,
        run.name,
        run.identity.split,
        run.identity.seed,
        ", ".join(tuned) or None,
        None if run.tau is None else Number(run.tau, digits=4),
        run.best_epoch,
        Number(run.validation.balanced) if run.validation else None,
        "yes" if any(run is chosen for chosen in method.runs) else "no",
    ]


def _facts(methods: list[Method]) -> Iterator[list[str]]:
    facts: dict[str, dict[str, None]] = {}
    for run in (run for method in methods for run in method.candidates):
        values = {**run.identity.recorded(), "cache fingerprint": run.cache_fingerprint, "device": run.device}
        values["code"] = run.code
        values |= {f"cache {name}": value for name, value in (run.cache_identity or {}).items()}
        values |= {f"{name} version": value for name, value in run.versions.items()}
        for name, value in values.items():
            if value not in (None, {}):
                facts.setdefault(name, {})[listed(value)] = None
    yield from ([name, "; ".join(seen)] for name, seen in facts.items())


def _excluded(methods: list[Method]) -> list[tuple[int | None, str, str, str]]:
    found = set()
    for run in (run for method in methods for run in method.runs):
        assert run.test
        entries = [(part, listed(run.identity.train_view), counts.summary()) for part, counts in run.left_out.items()]
        entries += [("test", view, "none was available, so the view is not scored") for view in run.test.skipped_views]
        for view, scores in run.test.views.items():
            entries.append(("test", view, scores.left_out.summary()))
            if scores.unknown_labels:
                entries.append(
                    ("test", view, f"{scores.unknown_labels:,} of a class unseen in training count as errors")
                )
        found |= {(run.identity.split, *entry) for entry in entries if entry[-1]}
    return sorted(found)
