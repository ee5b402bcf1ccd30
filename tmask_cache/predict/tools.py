"""Segments for the tools in which people correct them. `import` reads each of these files again."""

import html
import json
import os
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from tmask_cache.manifest.clips import UNKNOWN
from tmask_cache.manifest.importers.label_studio import PREDICTED_BY
from tmask_cache.manifest.importers.webvtt import VIDEO_NOTE
from tmask_cache.predict.segments import Segment

_TIER = "segments"
_MIME_TYPES = {".mp4": "video/mp4", ".mov": "video/quicktime", ".mpg": "video/mpeg", ".mpeg": "video/mpeg"}
# Containers round a frame's time to a millisecond, and the last frame's length comes from two of those.
_ROUNDING_SECONDS = 0.002


def as_elan(segments: Sequence[Segment], video: Path, out: Path, model: str, classes: Sequence[str]) -> bytes:
    """EAF 3.0, with the classes to choose from. An unknown segment is an empty annotation."""
    schema = {
        "xmlns:xsi": "http://www.w3.org/2001/XMLSchema-instance",
        "xsi:noNamespaceSchemaLocation": "http://www.mpi.nl/tools/elan/EAFv3.0.xsd",
    }
    # The format demands a date. A fixed one keeps equal segments equal files.
    about = {"AUTHOR": "tmask-cache", "DATE": "1970-01-01T00:00:00Z", "FORMAT": "3.0", "VERSION": "3.0"}
    document = Element("ANNOTATION_DOCUMENT", about | schema)
    header = SubElement(document, "HEADER", MEDIA_FILE="", TIME_UNITS="milliseconds")
    kind, relative = _MIME_TYPES.get(video.suffix.lower(), "video/*"), f"./{video_link(video, out)}"
    SubElement(header, "MEDIA_DESCRIPTOR", MEDIA_URL=video.as_uri(), MIME_TYPE=kind, RELATIVE_MEDIA_URL=relative)
    SubElement(header, "PROPERTY", NAME="lastUsedAnnotationId").text = str(len(segments))
    order = SubElement(document, "TIME_ORDER")
    tier = SubElement(document, "TIER", TIER_ID=_TIER, LINGUISTIC_TYPE_REF="class", ANNOTATOR=model)
    for number, segment in enumerate(segments, 1):
        # Slots of its own, as ELAN gives each annotation, so that moving an edge moves nothing else.
        slots = {"TIME_SLOT_REF1": f"ts{2 * number - 1}", "TIME_SLOT_REF2": f"ts{2 * number}"}
        for slot, time in zip(slots.values(), _ticks(segment, 1000), strict=True):
            SubElement(order, "TIME_SLOT", TIME_SLOT_ID=slot, TIME_VALUE=str(time))
        one = SubElement(SubElement(tier, "ANNOTATION"), "ALIGNABLE_ANNOTATION", slots, ANNOTATION_ID=f"a{number}")
        SubElement(one, "ANNOTATION_VALUE").text = "" if segment.label == UNKNOWN else segment.label
    typed = {"LINGUISTIC_TYPE_ID": "class", "TIME_ALIGNABLE": "true", "CONTROLLED_VOCABULARY_REF": "classes"}
    SubElement(document, "LINGUISTIC_TYPE", typed)
    SubElement(document, "LANGUAGE", LANG_ID="und", LANG_LABEL="undetermined (und)")
    vocabulary = SubElement(document, "CONTROLLED_VOCABULARY", CV_ID="classes")
    for number, name in enumerate(classes):
        entry = SubElement(vocabulary, "CV_ENTRY_ML", CVE_ID=f"cveid{number}")
        SubElement(entry, "CVE_VALUE", LANG_REF="und").text = name
    ElementTree.indent(document)
    return ElementTree.tostring(document, "UTF-8", xml_declaration=True) + b"\n"


def as_label_studio(segments: Sequence[Segment], video: Path, out: Path, model: str, classes: Sequence[str]) -> bytes:
    """One task with pre-annotations. Its frames count from 1 at one rate, and an end is inclusive."""
    rate = _frame_rate(segments[-1])
    results = [
        {
            "id": f"s{number}",
            "type": "timelinelabels",
            "from_name": _TIER,
            "to_name": "video",
            "score": round(segment.confidence, 4),
            "value": {"ranges": [{"start": start + 1, "end": end}], "timelinelabels": [segment.label]},
        }
        for number, segment in enumerate(segments, 1)
        for start, end in [_ticks(segment, rate)]
    ]
    data = {
        "video": f"/data/local-files/?d={quote(os.fsencode(video))}",
        "fps": rate,
        "classes": [{"value": name} for name in dict.fromkeys([*classes, UNKNOWN])],
        PREDICTED_BY: model,
    }
    task = {"data": data, "predictions": [{"model_version": model, "result": results}]}
    return (json.dumps([task], indent=2) + "\n").encode()


def as_webvtt(segments: Sequence[Segment], video: Path, out: Path, model: str, classes: Sequence[str]) -> bytes:
    cues = (
        f"{' --> '.join(map(_clock, _ticks(segment, 1000)))}\n{html.escape(segment.label, quote=False)}"
        for segment in segments
    )
    return ("\n\n".join(["WEBVTT", VIDEO_NOTE + video_link(video, out), *cues]) + "\n").encode()


def video_link(video: Path, out: Path) -> str:
    return quote(os.fsencode(os.path.relpath(video, out.parent)))


def _ticks(segment: Segment, per_second: float) -> tuple[int, int]:
    """Its start and its end, which is at least one tick later."""
    start = round(segment.start * per_second)
    return start, max(round(segment.end * per_second), start + 1)


def _clock(milliseconds: int) -> str:
    minutes, rest = divmod(milliseconds, 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{rest / 1000:06.3f}"


def _frame_rate(last: Segment) -> float:
    """The mean rate, or the whole or NTSC one that it stands for."""
    mean = last.end_frame / last.end
    usual = (round(mean), round(mean * 1.001) / 1.001)
    near = [rate for rate in usual if rate and abs(last.end_frame / rate - last.end) < _ROUNDING_SECONDS]
    return round(min(near, key=lambda rate: abs(rate - mean), default=mean), 9)
