"""BORIS's exports (Friard and Gamba, 2016): aggregated events with a row each, and tabular ones with START and STOP."""

import re
from collections import defaultdict
from dataclasses import replace

import numpy as np

from tmask_cache.errors import some
from tmask_cache.manifest.importers.table import Annotations
from tmask_cache.manifest.sheet import Sheet, header_key

_MEDIA = ("Media file name", "Media file path", "Media file")
_UNUSED = re.compile(
    r"observation|description|source|time|total|coding|media|fps|behavior|modifier|comment|status|image|duration"
)
_ROUNDING_SECONDS = 0.002


def read(sheet: Sheet) -> Annotations | None:
    media, behaviour, kind = sheet.find(*_MEDIA), sheet.find("Behavior"), sheet.find("Behavior type", "Status")
    first, last = sheet.find("Start (s)", "Time"), sheet.find("Stop (s)", "Time")
    if not (media and behaviour and kind and first and last):
        return None
    kinds = np.char.upper(sheet.cells(kind))
    points = some(dict.fromkeys(np.array(sheet.cells(behaviour))[kinds == "POINT"].tolist()))
    expected = f"a state event. Point events have no length and so are no clips: export again without {points}"
    sheet.refuse(kind, kinds == "POINT", expected)
    no_video = np.isin(sheet.cells(media), ["NA", "LIVE"])
    sheet.refuse(media, no_video, "a video. Live observations and those of pictures cannot be imported")

    sheet = sheet.without_thousands(first)
    starts, stops = (np.array(column) - _offsets(sheet) for column in sheet.decimals(first, last, required=True))
    if first == last:
        opening, closing = _pairs(sheet, kind, kinds)
        sheet, starts, stops = sheet.take(opening), starts[opening], stops[closing]
    sheet, before = _within_videos(sheet, media, starts, stops)
    made = {"Start (s)": (starts - before).round(6), "Stop (s)": (stops - before).round(6)}
    if subject := sheet.find("Subject"):
        made[subject] = np.array([name * (name != "No focal subject") for name in sheet.cells(subject)])
    others = any("#2" in source for source in sheet.cells("Source")) or any("Player #2" in row for row in sheet.titles)
    return Annotations(
        replace(sheet.with_columns(made), delimiter=","),
        f"BORIS's {'tabular' if first == last else 'aggregated'} events",
        {"video": media, "label": behaviour, "start_seconds": "Start (s)", "end_seconds": "Stop (s)"},
        unused=[first, last, *(header for header in sheet.columns if _UNUSED.match(header_key(header)))],
        notes=["only the videos of player 1 are imported."] * others,
        name_key=str,
    )


def _offsets(sheet: Sheet) -> np.ndarray:
    """BORIS adds the observation's offset to every time. Older versions state it above the header."""
    if not sheet.find("Time offset (s)"):
        stated = [row[1] for row in sheet.titles if row[1:] and header_key(row[0]) == "timeoffsets"]
        sheet = sheet.with_columns({"Time offset (s)": (stated[:1] or ["0"]) * len(sheet.rows)})
    return np.array(sheet.decimals(sheet.find("Time offset (s)") or "")[0].fill_null(0))


def _pairs(sheet: Sheet, kind: str, kinds: np.ndarray) -> tuple[list[int], list[int]]:
    """The positions of the START rows, and of the STOP row of each."""
    sheet.refuse(kind, ~np.isin(kinds, ["START", "STOP"]), "START or STOP")
    modifiers = [header for header in sheet.columns if header_key(header).startswith("modifier")]
    states = list(zip(*map(sheet.cells, ("Observation id", "Subject", "Behavior", *modifiers)), strict=True))
    times = np.array(sheet.decimals(sheet.find("Time") or "")[0])
    running: dict[tuple[str, ...], int] = {}
    closing, unpaired = {}, np.zeros(len(kinds), bool)
    # In order of time, so that a sorted export reads the same. A state can stop and start again at one time.
    for row in np.lexsort((kinds == "START", times)).tolist():
        earlier = running.pop(states[row], None)
        if kinds[row] == "STOP" and earlier is not None:
            closing[earlier], unpaired[earlier] = row, False
        else:
            unpaired[row] = True
            if kinds[row] == "START":
                running[states[row]] = row
    sheet.refuse(
        kind, unpaired, "a START and then a STOP for each state. Use BORIS's Fix unpaired events, and export again"
    )
    return sorted(closing), [closing[row] for row in sorted(closing)]


def _within_videos(sheet: Sheet, media: str, starts: np.ndarray, stops: np.ndarray) -> tuple[Sheet, np.ndarray]:
    """An observation's videos play one after another on one clock. Each row's video, and the seconds before it."""
    videos, observations = sheet.cells(media), sheet.cells("Observation id")
    videos_of = defaultdict(set)
    for observation, video in zip(observations, videos, strict=True):
        videos_of[observation].add(video)
    listed = sum("Player #1" in row for row in sheet.titles)
    before, unknown, crossing = np.zeros(len(videos)), np.zeros(len(videos), bool), np.zeros(len(videos), bool)
    for row, (source, lengths) in enumerate(zip(sheet.cells("Source"), sheet.cells("Media duration (s)"), strict=True)):
        queue = source.split("|")[0].partition(":")[2].split(";")
        seconds = re.findall(r"[0-9]+(?:\.[0-9]+)?", lengths.split("|")[0])[: len(queue)]
        if len(queue) == 1 and queue[0]:  # BORIS finds no video for a time beyond its length.
            videos[row] = queue[0] if videos[row] == "Not found" else videos[row]
        elif len(queue) > 1 and len(seconds) == len(queue):
            edges = np.cumsum([0, *map(float, seconds)])
            place = min(int(np.searchsorted(edges[1:], starts[row], "right")), len(queue) - 1)
            videos[row], before[row] = queue[place], edges[place]
            crossing[row] = place + 1 < len(queue) and stops[row] > edges[place + 1] + _ROUNDING_SECONDS
        else:
            several = bool(observations[row]) and len(videos_of[observations[row]]) > 1
            unknown[row] = len(queue) > 1 or listed > 1 or several
    expected = "one video for the observation, or each video's length. Export again from a current BORIS"
    sheet.refuse(media, unknown, expected)
    sheet.refuse(media, crossing, "an event within one video. Split it where this video ends")
    return sheet.with_columns({media: videos}), before
