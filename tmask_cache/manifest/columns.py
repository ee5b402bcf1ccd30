"""Which column of a user's table is the video, the label, the camera, the person and the part."""

import difflib
import re
import shlex
from collections.abc import Mapping, Sequence

from tmask_cache.errors import UserError
from tmask_cache.manifest.sheet import Sheet, header_key

ALIASES = {
    "video": (
        *("video_path", "path", "file_path", "file", "file_name", "video_file", "video_name"),
        *("media_file", "media_file_name", "media_file_path", "video_id"),
    ),
    "label": ("class", "class_name", "action", "activity", "behavior", "behaviour"),
    "view": ("camera", "cam", "view_id", "camera_id", "camera_view", "camera_name", "cam_id", "view_name", "viewpoint"),
    "subject": (
        *("subject_id", "person", "person_id", "participant", "participant_id"),
        *("actor", "actor_id", "driver", "driver_id", "performer", "patient", "patient_id", "signer", "signer_id"),
    ),
    "event": ("event_id",),
    "part": ("subset", "partition", "set"),
    "split": ("fold",),
}
IGNORE = "ignore"
# For each column whose loss would leak, what it names and the words that hint at it.
_HINTS = {
    "view": ("camera", "[ck]am|[ck]amera|webcam|view|viewpoint|angle|sensor|device|perspective"),
    "subject": (
        "person",
        "subject|subj|^sub(?= id$|$)|person|participant|pid|actor|driver|user|performer|patient|speaker"
        "|signer|player|worker|student|child|infant|volunteer|individual|animal|mouse|rat|athlete|operator|surgeon",
    ),
}
# `userId` names a person, and `user age` does not.
_NAMING = r"(s|id|name|no|num|number)?\b(?! (age|sex|gender|height|weight|comments?|notes?|count|fps)$)"

Columns = Mapping[str, str | Sequence[str]]
"""From our name for a column to its header, and from `ignore` to one header or several."""


def column_option(name: str, header: str) -> str:
    return f"--column {name}={shlex.quote(header)}"


def column_pairs(columns: Columns) -> list[tuple[str, str]]:
    return [(name, one) for name, typed in columns.items() for one in ([typed] if isinstance(typed, str) else typed)]


def header_words(header: str) -> str:
    """`clipStart (s)` as `clip start s`."""
    return " ".join(re.findall(r"[^\W\d_]+|\d+", re.sub("(?<=[a-z])(?=[A-Z])", " ", header).casefold()))


def refuse_misspelt(sheet: Sheet, free: Sequence[str], absent: Sequence[str]) -> None:
    """Ignoring `end_frme` or `prat` would give other clips without a word."""
    for header in free:
        typed = header_key(header)
        for name in absent:
            key = header_key(name)
            if sorted(typed) == sorted(key) or difflib.get_close_matches(typed, [key], cutoff=0.85):
                raise UserError(
                    f"{sheet.header_row}, column {header!r}: is this {name!r}? If so, give "
                    f"{column_option(name, header)}; if not, {column_option(IGNORE, header)}."
                )


def refuse_unread_groups(sheet: Sheet, free: Sequence[str], absent: Sequence[str]) -> None:
    for name, (what, words) in _HINTS.items():
        for header in free if name in absent else ():
            if re.search(rf"\b({words}){_NAMING}", header_words(header)) and sheet.looks_like(header, "."):
                raise UserError(
                    f"{sheet.header_row}, column {header!r}: it may name the {what}, and without that one moment can "
                    f"be both trained on and tested. Give {column_option(name, header)}, or "
                    f"{column_option(IGNORE, header)}."
                )
