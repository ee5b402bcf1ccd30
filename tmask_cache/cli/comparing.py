"""`compare`."""

from typing import TYPE_CHECKING, Annotated

import typer

import tmask_cache
from tmask_cache.cli import show
from tmask_cache.cli.command import Outcome, command

if TYPE_CHECKING:
    from tmask_cache.commands.compare import Gaps

app = typer.Typer()

_SIDE = "A run, or a method: a probe's name, a label in the report, a wildcard, or settings as in tempo,layer=8."


@command(app, "compare")
def compare(
    a: Annotated[str, typer.Argument(help=_SIDE)],
    b: Annotated[str, typer.Argument(help="What is subtracted from it, named in the same way.")],
    workspace: str | None,
    runs: Annotated[str | None, typer.Option(metavar="PATTERN", help="Narrow both, as in train_view=cam1.")] = None,
    centre: Annotated[bool, typer.Option("--centre", help="Centre A as evaluate --centre does.")] = False,
) -> Outcome:
    """Give A minus B on the test clips that both scored, with a 95% interval over people."""
    found = tmask_cache.compare_runs(a, b, workspace, runs=runs, centre=centre)
    means = {"trained view": found.trained_view, "cross-view": found.cross_view}

    def row(name: str, gaps: "Gaps") -> list[object]:
        balanced, gains = gaps.balanced, list(gaps.by_person.values())
        ahead = f"{sum(gain > 0 for gain in gains)} of {len(gains)}" if gains else "-"
        return [name, gaps.clips, f"{balanced.a:.1f}", f"{balanced.b:.1f}", balanced.shown(), gaps.top1.shown(), ahead]

    def text() -> None:
        for letter, side in (("A", found.a), ("B", found.b)):
            print(f"{letter}: {side.name}" + f" ({len(side.runs):,} runs)" * (len(side.runs) > 1))
        alone = [gaps.views for gaps in means.values() if gaps]
        rows = [row(name, gaps) for name, gaps in means.items() if gaps]
        rows += [row(view, gaps) for view, gaps in found.views.items() if [view] not in alone]
        show.table(["", "clips", "A", "B", "balanced, A - B", "top-1, A - B", "people with A ahead"], rows)
        print("A and B are balanced accuracies. In brackets is the 95% interval.")
        for name, gaps in means.items():
            if gaps and gaps.balanced.over == "people":
                print(f"{name.capitalize()} ({', '.join(gaps.views)}): {gaps.balanced.verdict('A')}.")
        for note in found.notes:
            print(note)

    return Outcome(found, text)
