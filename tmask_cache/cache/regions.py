"""The part of a camera's picture that a model sees, as users type it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tmask_cache.errors import UserError

Region = tuple[float, float, float, float]
"""Left, top, width and height, as fractions of the displayed frame."""

WHOLE: Region = (0, 0, 1, 1)
# Thirds that were typed as 0.667 and 0.334 still end at the edge.
_SLACK = 0.0011


def parse_regions(typed: Iterable[str]) -> dict[str, Region]:
    """By view, from `VIEW=x,y,w,h`."""
    regions: dict[str, Region] = {}
    for entry in typed:
        view, _, numbers = (part.strip() for part in entry.rpartition("="))
        try:
            x, y, w, h = (float(number) + 0.0 for number in numbers.split(","))  # Adding 0 turns -0 into 0.
        except ValueError:
            view = ""
        if not view:
            raise UserError(f"The region {entry!r} is not of the form VIEW=x,y,w,h, as in front=0.25,0,0.5,1.")
        if not all(
            0 <= start < 1 and length > 0 and start + length <= 1 + _SLACK for start, length in ((x, w), (y, h))
        ):
            raise UserError(
                f"The region {entry!r} does not lie in the frame. Give its left edge, top edge, width and height as "
                "fractions from 0 to 1, so that x + w and y + h are at most 1."
            )
        if regions.setdefault(view, (x, y, w, h)) != (x, y, w, h):
            raise UserError(f"The view {view} is given two regions. Give it one.")
    return regions


def typed_regions(regions: Mapping[str, Sequence[float]]) -> tuple[str, ...]:
    """One spelling for equal regions."""
    return tuple(
        f"{view}={','.join(str(float(number)).removesuffix('.0') for number in regions[view])}"
        for view in sorted(regions)
    )


def checked_regions(given: Any) -> Any:
    """A setting's value: one text, several, or in Python a dictionary of four numbers by view."""
    if isinstance(given, Mapping):
        given = [f"{view}={box if isinstance(box, str) else ','.join(map(str, box))}" for view, box in given.items()]
    given = [given] if isinstance(given, str) else given
    return typed_regions(parse_regions(map(str, given))) if isinstance(given, list | tuple) else given
