"""ELAN's tab-delimited text: with a column for each tier, or without a header and with a row for each annotation."""

import csv
import re
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

import numpy as np

from tmask_cache.errors import UserError, some
from tmask_cache.manifest.clips import UNKNOWN, flags
from tmask_cache.manifest.columns import ALIASES, Columns, column_option, column_pairs
from tmask_cache.manifest.importers.table import Annotations, Unlabelled, read_clips
from tmask_cache.manifest.sheet import Sheet
from tmask_cache.manifest.table_files import HEADER_ROWS, open_text
from tmask_cache.manifest.videos import VIDEO_SUFFIXES

# ELAN's names for its time formats. Timecodes are known only so that their columns can be counted.
_FORMATS = {
    "hh:mm:ss.ms": r"[0-9]+:[0-9]{2}:[0-9]{2}\.[0-9]+",
    "ss.msec": r"[0-9]+\.[0-9]+",
    "msec": "[0-9]+",
    "timecode": "[0-9]+(:[0-9]{2}){2}[:;][0-9]{2}",
}
_TIME_HEADER = re.compile(
    r"(Begin Time|End Time|Duration) - |.+ - (hh:mm:ss\.ms|ss\.msec|msec|PAL|NTSC)", re.IGNORECASE
)
_FILES = ("video", "File Path", "File", "Datei", "Fichier")
_NO_TIERS = (*_FILES, "Participant", "subject", "view", "part", "split")
_MEDIA = re.compile(r"#(?:file:(?://)?)?(?P<path>.+?) -- offset: (?P<offset>-?[0-9]+)")


def read(sheet: Sheet, chosen: Columns) -> Annotations | None:
    if not (times := list(filter(_TIME_HEADER.match, sheet.columns))):
        return None
    sheet = sheet.without_thousands(times[0])
    taken = {sheet.find(header) for _, header in column_pairs(chosen)}
    taken |= set(map(sheet.find, _NO_TIERS))
    tiers = [
        header
        for header in sheet.columns
        if header not in taken and not _TIME_HEADER.match(header) and sheet.looks_like(header, ".")
    ]
    wanted = dict(column_pairs(chosen)).get("label")
    tier = sheet.find(wanted) if wanted else tiers[0] if len(tiers) == 1 else sheet.find("label", *ALIASES["label"])
    if not tier and not wanted and tiers:
        raise UserError(
            f"{sheet.path} has several tiers, and so several labels at once: {some(map(repr, tiers))}. Choose one, as "
            f"in {column_option('label', tiers[0])}."
        )
    for name, others in ALIASES.items():
        if name != "label" and (other := sheet.find(name, *others)) in tiers and other != tier:
            raise UserError(
                f"{sheet.path}: the tier {other!r} may hold annotations, or name the {name}. Give "
                f"{column_option('ignore', other)} or {column_option(name, other)}."
            )
    notes: list[str] = []
    video = sheet.find(*_FILES) or "video"
    # An export of several documents names each one's .eaf file, which is named after its video.
    videos = [re.sub(r"(?i)\.eaf$", "", name) for name in sheet.cells(video)]
    if not any(videos) and "video" not in chosen:
        videos = [_linked_video(sheet, notes)] * len(videos)
    columns = {"video": video} | ({"label": tier} if tier else {})
    found = Annotations(sheet.with_columns({video: videos}), "an ELAN export", columns, notes=notes, name_key=str)
    if not tier or not (empty := sheet.columns[tier].null_count):
        return found
    notes.append(f"{empty:,} rows have no annotation on the tier {tier!r}, and give no clips.")
    # A row that no tier fills is an empty annotation. The others belong to another tier.
    blank = np.all([flags(sheet.columns[name].is_null()) for name in {*tiers, tier}], axis=0)
    blank &= flags(sheet.columns[times[0]].is_valid()) & flags(found.sheet.columns[video].is_valid())
    unlabelled = _spans(replace(found, sheet=found.sheet.take(blank)), tier, chosen) if blank.any() else []
    return replace(found, sheet=found.sheet.take(flags(sheet.columns[tier].is_valid())), unlabelled=unlabelled)


def _spans(blank: Annotations, tier: str, chosen: Columns) -> list[Unlabelled]:
    """Read as clips are, under a stand-in label."""
    sheet = blank.sheet.with_columns({tier: [UNKNOWN] * len(blank.sheet.rows)})
    spans = read_clips(replace(blank, sheet=sheet), chosen)[0].select(Unlabelled._fields).drop_null()
    return [Unlabelled(**span) for span in spans.to_pylist()]


def _linked_video(sheet: Sheet, notes: list[str]) -> str:
    links = [link for row in sheet.titles if (link := _MEDIA.match(",".join(row)))]
    videos = [link for link in links if link["path"].lower().endswith(VIDEO_SUFFIXES)]
    if not videos:
        notes.append("it names no video, so the one with the export's own name is meant.")
        return sheet.path.stem
    if int(videos[0]["offset"]):
        raise UserError(
            f"{sheet.path} links its video with an offset of {videos[0]['offset']} ms, and does not say whether the "
            "times include it. Export with `Add master media time offset`, and change the offset in that line to 0."
        )
    if len(videos) > 1:
        notes.append(f"only the first of {len(videos)} linked videos is imported.")
    return unquote(videos[0]["path"])


def read_headerless(path: Path, chosen: Columns) -> Annotations | None:
    """Rows of tier, participant, begin, end, duration, annotation and file, of which some may be left out."""
    with open_text(path) as file:
        head = [file.readline(2**16).rstrip("\r\n") for _ in range(HEADER_ROWS)]
        above = next((n for n, line in enumerate(head) if line.strip() and not line.lstrip('"').startswith("#")), 0)
        linked = any(map(_MEDIA.search, head[:above]))
        for delimiter in "\t;,":
            if places := _places(
                [cell.strip() for cell in next(csv.reader([head[above]], delimiter=delimiter), [])], linked
            ):
                break
        else:
            return None
        file.seek(0)
        try:
            rows = [[cell.strip() for cell in row] for row in csv.reader(file, delimiter=delimiter)]
        except csv.Error as error:
            raise UserError(f"{path}: {error}. Look for a stray quote.") from None
    numbers = [number for number, row in enumerate(rows, 1) if number > above and any(row)]
    fields = {header: ["".join(rows[n - 1][place : place + 1]) for n in numbers] for header, place in places.items()}
    tiers, labels = fields.pop("tier"), fields.pop("annotation")
    wanted = dict(column_pairs(chosen)).get("label")
    for name in dict.fromkeys(tiers):
        if name == wanted or len(fields) < HEADER_ROWS:
            fields[name] = [label * (tier == name) for tier, label in zip(tiers, labels, strict=True)]
    return read(replace(Sheet.of(path, fields, numbers), titles=tuple(rows[:above])), chosen)


def _places(cells: list[str], linked: bool) -> dict[str, int] | None:
    """Each time comes in every format that was ticked, so the first format's return marks the end time."""
    formats = [next((name for name, form in _FORMATS.items() if re.fullmatch(form, cell)), None) for cell in cells]
    if len(cells) < 4:
        return None
    begin = 1 if formats[1] in ("hh:mm:ss.ms", "ss.msec") else 2
    # Other tables lack a header too, so something must be particular to ELAN.
    ours = linked or not cells[1] or formats[begin] == "hh:mm:ss.ms" or cells[-1].lower().endswith(".eaf")
    if not ours or cells[0].lower().endswith(VIDEO_SUFFIXES):
        return None
    if formats[begin] in (None, "timecode") or formats[begin] not in formats[begin + 1 :]:
        return None
    count = formats.index(formats[begin], begin + 1) - begin
    after = begin + 2 * count
    files = [place for place in range(after + 1, len(cells)) if cells[place].lower().endswith(".eaf")]
    if min(files, default=len(cells)) > after + count and formats[after] == formats[begin]:  # A duration.
        after += count
    places = {"tier": 0, f"Begin Time - {formats[begin]}": begin, f"End Time - {formats[begin]}": begin + count}
    places |= {"Participant": 1} if begin == 2 else {}
    return places | {"annotation": after} | ({"File": files[-1]} if files else {})
