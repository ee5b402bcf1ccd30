"""Results as text on standard output."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from tmask_cache.cli.command import shared
from tmask_cache.errors import some
from tmask_cache.system.command_line import command_line, in_workspace

if TYPE_CHECKING:
    from rich.console import Console

    from tmask_cache.runs.metrics import Scores
    from tmask_cache.runs.pooling import Headline
    from tmask_cache.runs.predictions import Results


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], names: int = 1) -> None:
    """The first `names` columns are text, the rest numbers."""
    from rich import box
    from rich.table import Table

    drawn = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for number, header in enumerate(headers):
        drawn.add_column(header, justify="left" if number < names else "right", overflow="fold")
    for row in rows:
        drawn.add_row(*(f"{cell:,}" if isinstance(cell, int) else str(cell) for cell in row))
    _console().print(drawn)


def fits(rows: Iterable[Sequence[str]]) -> bool:
    """Whether `table` would fold none of these cells."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return sum(widths) + 3 * (len(widths) - 1) <= _console().width


def _console() -> "Console":
    from rich.console import Console

    console = Console(markup=False, highlight=False, emoji=False)
    console.width = console.width if console.is_terminal else 200
    return console


def next_step(command: str, **settings: object) -> None:
    next_line(command_line(command, **settings))


def next_line(line: str) -> None:
    print("Next:", in_workspace(line, shared.get("workspace")))


def clip_counts(counts: Mapping[str, Mapping[str, int]], ready: Mapping[str, Mapping[str, int]] | None = None) -> None:
    def cell(view: str, part: str) -> str:
        annotated = f"{counts[view].get(part, 0):,}"
        return annotated if ready is None else f"{ready.get(view, {}).get(part, 0):,} of {annotated}"

    parts = ("train", "val", "test")
    table(["view", *parts], ([view, *(cell(view, part) for part in parts)] for view in counts))


def problems(items: Iterable[tuple[str, str, str | None]]) -> None:
    """Of names, statuses and causes. A cause that many share is given once."""
    sharing = defaultdict(list)
    for name, status, problem in items:
        if problem:
            sharing[status, problem].append(name)
    for (status, problem), names in sharing.items():
        print(f"{some(names, 3)} {'is' if len(names) == 1 else 'are'} {status}: {problem}")


def percent(scores: "Scores | None", metric: str = "balanced") -> str:
    return "-" if scores is None else f"{getattr(scores, metric):.2f}"


def intervals(found: "Headline") -> None:
    from tmask_cache.runs.pooling import caution

    names = {"trained_view": "Trained view", "cross_view": "Cross-view", "fused": "Fused"}
    for scope, scores in found.items():
        balanced, top1 = scores["balanced"], scores["top1"]
        over = f"{balanced.people:,} people" if balanced.over == "people" else "clips"
        print(f"{names[scope]}: balanced {balanced.shown()}, top-1 {top1.shown()}; 95% intervals over {over}.")
    if note := caution(scores["balanced"] for scores in found.values()):
        print(note)


def guessing(above: Mapping[str, bool]) -> None:
    names = {"trained_view": "on the trained view", "cross_view": "across views"}
    if weak := [names[scope] for scope, passed in above.items() if not passed]:
        print(f"The balanced accuracy {' and '.join(weak)} is not above guessing (one-sided test at 5%).")


def results(found: "Results", adapted: Sequence[str] = ()) -> None:
    def row(name: str, scores: "Scores", masked: float | None = None) -> list[object]:
        shares = (percent(scores, metric) for metric in ("balanced", "top1", "top5"))
        return [name, scores.clips, *shares, "" if masked is None else f"{masked:.1%}"]

    trained = found.trained_view.views if found.trained_view else []
    roles = dict.fromkeys(adapted, " (adapted)") | dict.fromkeys(trained, " (trained)")
    rows = [row(view + roles.get(view, ""), scores, scores.masked_fraction) for view, scores in found.views.items()]
    if found.trained_view and len(trained) > 1:
        rows.append(row("trained views together", found.trained_view))
    if found.cross_view:
        rows.append(row("cross-view mean", found.cross_view))
    table(["view", "clips", "balanced", "top-1", "top-5", "masked"], rows)
    if found.cross_view:
        print(f"The cross-view mean is over {', '.join(found.cross_view.views)}.")
    if adapted:
        print(f"Adapted to unlabelled footage of {', '.join(adapted)}. This is not the paper's protocol.")
    if found.skipped_views:
        print(f"Not extracted, so not scored: {', '.join(found.skipped_views)}.")
    for view, scores in found.views.items():
        if summary := scores.left_out.summary():
            print(f"Clips of {view}: {summary}.")
        if unknown := scores.unknown_labels:
            print(f"Clips of {view}: {unknown:,} have a class that training did not see, and count as errors.")
