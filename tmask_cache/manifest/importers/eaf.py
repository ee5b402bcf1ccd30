"""ELAN's own documents, in the ELAN Annotation Format."""

import re
from collections import Counter
from pathlib import Path
from urllib.parse import unquote
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from tmask_cache.errors import UserError, some
from tmask_cache.manifest.columns import Columns, column_option, column_pairs
from tmask_cache.manifest.importers.linked import NAMESAKE, Span, annotations, linked_video
from tmask_cache.manifest.importers.table import Annotations
from tmask_cache.manifest.sheet import NO_CLIPS, NoClips
from tmask_cache.manifest.table_files import open_text


def read(path: Path, root: Path, chosen: Columns) -> Annotations:
    try:
        with open_text(path) as file:
            document = ElementTree.fromstring(file.read().lstrip())
        if document.tag != "ANNOTATION_DOCUMENT":
            raise ValueError(f"its root is {document.tag[:80]!r}")
        tier = _tier(path, document, dict(column_pairs(chosen)).get("label"))
        media = document.iterfind("HEADER/MEDIA_DESCRIPTOR")
        first, *others = [one for one in media if not one.get("MIME_TYPE", "").startswith("audio")] or [Element("")]
        spans = _spans(path, document, tier, int(first.get("TIME_ORIGIN", 0)))
    except (ElementTree.ParseError, ValueError, KeyError, OverflowError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UserError(f"{path} is not a whole ELAN document ({cause}). Save it again from ELAN.") from None
    urls = filter(None, (first.get("RELATIVE_MEDIA_URL"), first.get("MEDIA_URL")))
    links = [unquote(re.sub("^file:(//)?", "", url)) for url in urls]
    notes = [f"only the first of {len(others) + 1} linked videos is imported."] * bool(others)
    notes += [NAMESAKE] * (not links)
    video, subject = linked_video(path, links, root), tier.get("PARTICIPANT", "")
    # The tier's name heads the labels only where --column asks for it.
    label = tier.attrib["TIER_ID"] if "label" in chosen else "label"
    return annotations(path, "an ELAN document", video, spans, notes, label, subject=subject)


def _tier(path: Path, document: Element, wanted: str | None) -> Element:
    tiers = {tier.attrib["TIER_ID"]: tier for tier in document.iterfind("TIER") if "".join(tier.itertext()).strip()}
    if not tiers:
        raise NoClips(f"{path} {NO_CLIPS}")
    if wanted in tiers or (wanted is None and len(tiers) == 1):
        return tiers[wanted or min(tiers)]
    found = "several tiers, and so several labels at once" if wanted is None else f"nothing on {wanted!r}. Its tiers"
    raise UserError(
        f"{path} has {found}: {some(map(repr, tiers))}. Choose one, as in {column_option('label', min(tiers))}."
    )


def _spans(path: Path, document: Element, tier: Element, origin_ms: int) -> list[Span]:
    """An annotation that refers to another has that one's times, unless several divide it up."""
    slots = {slot.attrib["TIME_SLOT_ID"]: slot.get("TIME_VALUE") for slot in document.iterfind("TIME_ORDER/TIME_SLOT")}
    by_id = {one.attrib["ANNOTATION_ID"]: one for one in document.iterfind("TIER/ANNOTATION/*")}
    ours = tier.findall("ANNOTATION/*")
    sharing = Counter(one.get("ANNOTATION_REF") for one in ours)
    spans = []
    for one in ours:
        parent = one.get("ANNOTATION_REF")
        timed = by_id[parent] if parent and sharing[parent] == 1 else one
        start, end = (slots.get(timed.get(f"TIME_SLOT_REF{number}", "")) for number in (1, 2))
        label = one.findtext("ANNOTATION_VALUE", "").strip()
        if start is None or end is None:
            raise UserError(
                f"{path}: the annotation {label[:80]!r} on the tier {tier.get('TIER_ID')!r} has no times of its own. "
                "Choose a tier that is aligned with the video, or export tab-delimited text."
            )
        spans.append(Span(label, (int(start) + origin_ms) / 1000, (int(end) + origin_ms) / 1000))
    return spans
