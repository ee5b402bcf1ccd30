"""PNG pictures with a note in them, by which we know ours."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_KEY = "tmask-cache"


def save_picture(path: Path, figure: "Figure", note: dict[str, Any]) -> None:
    figure.savefig(path, format="png", dpi=150, metadata={_KEY: json.dumps(note)})


def picture_note(path: Path) -> dict[str, Any] | None:
    """None if there is no such picture, or if it has no note."""
    try:
        with Image.open(path) as picture:
            return json.loads(picture.info[_KEY])
    except (OSError, KeyError, ValueError):
        return None


def like_first_release(path: Path, width: int) -> bool:
    """Its pictures have no note. An editor would not keep Matplotlib's name in them."""
    try:
        with Image.open(path) as picture:
            plotted = picture.info.get("Software", "").startswith("Matplotlib")
            return plotted and picture.width == width and _KEY not in picture.info
    except OSError:
        return False
