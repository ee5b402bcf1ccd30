"""WebVTT (W3C): each cue is a clip, and its text is the label."""

import html
import itertools
import re
from pathlib import Path
from urllib.parse import unquote

from tmask_cache.errors import UserError
from tmask_cache.manifest.clips import UNKNOWN
from tmask_cache.manifest.importers.linked import NAMESAKE, Span, annotations, linked_video
from tmask_cache.manifest.importers.table import Annotations
from tmask_cache.manifest.table_files import open_text

VIDEO_NOTE = "NOTE video: "
"""The format cannot link a video, so a comment does, with the path as in a URL."""
_TIME = r"(?:([0-9]{1,5}):)?([0-5][0-9]):([0-5][0-9][.,][0-9]{3})"
_TIMINGS = re.compile(rf"{_TIME}\s*-->\s*{_TIME}(?:\s.*)?")
_NO_CUE = re.compile(r"(WEBVTT|NOTE|STYLE|REGION)(\s|$)")


def read(path: Path, root: Path) -> Annotations:
    with open_text(path) as file:
        lines = [(number, line.strip()) for number, line in enumerate(file, 1)]
    blocks = [list(block) for filled, block in itertools.groupby(lines, lambda line: bool(line[1])) if filled]
    if not blocks or not blocks[0][0][1].startswith("WEBVTT"):
        raise UserError(f"{path} does not begin with WEBVTT, so it is no WebVTT file. Export it again in that format.")
    spans, links = [], []
    for block in blocks:
        timed = [place for place, (_, line) in enumerate(block) if "-->" in line]
        if not _NO_CUE.match(block[0][1]) and (not timed or timed[0] > 1):
            raise UserError(
                f"{path}, line {block[0][0]}: {block[0][1][:80]!r} belongs to no cue. Put it right below its times, "
                "or write NOTE before it."
            )
        if block[0][1].startswith(VIDEO_NOTE):
            links.append(unquote(block[0][1].removeprefix(VIDEO_NOTE)))
        spans += [_cue(path, block[first:end]) for first, end in itertools.pairwise([*timed, len(block)])]
    if len(set(links)) > 1:
        raise UserError(f"{path} names {len(set(links))} videos. Give each video a file of its own.")
    return annotations(path, "WebVTT", linked_video(path, links, root), spans, [NAMESAKE] * (not links))


def _cue(path: Path, lines: list[tuple[int, str]]) -> Span:
    (number, timings), *text = lines
    if not (found := _TIMINGS.fullmatch(timings)):
        raise UserError(f"{path}, line {number}: found {timings[:80]!r}; expected 00:01:02.500 --> 00:01:04.000.")
    if len(text) > 1:
        raise UserError(f"{path}, line {text[1][0]}: a cue has a second line of text. Give each cue one label.")
    start, end = (
        round(3600 * int(hours or 0) + 60 * int(minutes) + float(seconds.replace(",", ".")), 3)
        for hours, minutes, seconds in (found.groups()[:3], found.groups()[3:])
    )
    if end <= start:
        raise UserError(f"{path}, line {number}: the cue {timings[:80]!r} has no length. End it after its start.")
    label = html.unescape(re.sub("<[^<>]*>", "", text[0][1])).strip() if text else ""
    return Span("" if label == UNKNOWN else label, start, end)
