"""Results as text on standard output."""

import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from tmask_cache.cli.command import shared

if TYPE_CHECKING:
    from tmask_cache.runs.metrics import Scores
    from tmask_cache.runs.predictions import Results


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], names: int = 1) -> None:
    """The first `names` columns are text, the rest numbers."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    drawn = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for number, header in enumerate(headers):
        drawn.add_column(header, justify="left" if number < names else "right", overflow="fold")
    for row in rows:
        drawn.add_row(*(f"{cell:,}" if isinstance(cell, int) else str(cell) for cell in row))
    console = Console(markup=False, highlight=False, emoji=False)
    console.width = console.width if console.is_terminal else 200
    console.print(drawn)


def next_step(command: str, **settings: object) -> None:
    """A line to paste. It names the workspace if this command did, and `settings` as options."""
    words = ["tmask-cache", *_options({"workspace": shared.get("workspace")}), command, *_options(settings)]
    print("Next:", *words)


def _options(settings: Mapping[str, object]) -> Iterator[str]:
    for name, values in settings.items():
        option = f"--{name.replace('_', '-')}"
        for value in values if isinstance(values, tuple) else (values,):
            if value is True:
                yield option
            elif value is not None and value is not False:
                yield f"{option} {shlex.quote(str(value))}"


def clip_counts(counts: Mapping[str, Mapping[str, int]], ready: Mapping[str, Mapping[str, int]] | None = None) -> None:
    def cell(view: str, part: str) -> str:
        annotated = f"{counts[view].get(part, 0):,}"
        return annotated if ready is None else f"{ready.get(view, {}).get(part, 0):,} of {annotated}"

    parts = ("train", "val", "test")
    table(["view", *parts], ([view, *(cell(view, part) for part in parts)] for view in counts))


def percent(scores: "Scores | None", metric: str = "balanced") -> str:
    return "-" if scores is None else f"{getattr(scores, metric):.2f}"


def results(found: "Results") -> None:
    def row(name: str, scores: "Scores", masked: float | None = None) -> list[object]:
        shares = (percent(scores, metric) for metric in ("balanced", "top1", "top5"))
        return [name, scores.clips, *shares, "" if masked is None else f"{masked:.1%}"]

    trained = found.trained_view.views if found.trained_view else []
    rows = [row(view + " (trained)" * (view in trained), own, own.masked_fraction) for view, own in found.views.items()]
    if found.trained_view and len(trained) > 1:
        rows.append(row("trained views together", found.trained_view))
    if found.cross_view:
        rows.append(row("cross-view mean", found.cross_view))
    table(["view", "clips", "balanced", "top-1", "top-5", "masked"], rows)
    if found.cross_view:
        print(f"The cross-view mean is over {', '.join(found.cross_view.views)}.")
    if found.skipped_views:
        print(f"Not extracted, so not scored: {', '.join(found.skipped_views)}.")
    for view, own in found.views.items():
        if summary := own.left_out.summary():
            print(f"Clips of {view}: {summary}.")
        if own.unknown_labels:
            print(
                f"Clips of {view}: {own.unknown_labels:,} have a class that training did not see, and count as errors."
            )
