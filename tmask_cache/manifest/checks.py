"""What must hold between the parts of a split, and what is worth saying about them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tmask_cache.errors import UserError, some
from tmask_cache.manifest.clips import DEFAULT, Manifest, codes, distinct, flags
from tmask_cache.manifest.draft import where
from tmask_cache.manifest.leaks import overlap_links, shared_frames
from tmask_cache.settings import PARTS

_PART_WORDS = {"train": "training", "val": "validation", "test": "test"}


def comparable_spans(clips: pa.Table) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """For frames and for seconds: which clips that unit describes, their starts and their ends.

    A whole video counts in both. Frames against seconds needs the video's timestamps, so stage two checks that.
    """
    uses = {
        unit: flags(pc.or_(clips[f"start_{unit}"].is_valid(), clips[f"end_{unit}"].is_valid()))
        for unit in ("frame", "seconds")
    }
    for unit, other in (("frame", "seconds"), ("seconds", "frame")):
        if unit == "frame" or uses[unit].any():
            starts = clips[f"start_{unit}"].cast(pa.float64()).fill_null(0).to_numpy()
            yield ~uses[other], starts, clips[f"end_{unit}"].cast(pa.float64()).fill_null(np.inf).to_numpy()


def check_splits(clips: pa.Table, files: np.ndarray, official: bool) -> list[str]:
    """Refuse leaks in every task and split, and return notes. `files` numbers each clip's video.

    A user cannot mend an `official` split, so classes that it lacks in training are stated instead of refused.
    """
    notes: dict[str, list[str]] = defaultdict(list)
    pairs = sorted(clips.group_by(["task", "split"]).aggregate([]).to_pylist(), key=lambda pair: tuple(pair.values()))
    for pair in pairs:
        task, split = pair["task"], pair["split"]
        name = f"split {split}" if task == DEFAULT else f"{task} split {split}"
        keep = flags(pc.and_(pc.equal(clips["task"], task), pc.equal(clips["split"], split)))
        chosen = clips if keep.all() else clips.filter(keep)
        parts: dict[str, np.ndarray] = {part: flags(pc.equal(chosen["part"], part)) for part in PARTS}
        try:
            _refuse_shared_frames(chosen, files[keep], parts)
            _refuse_shared_events(chosen, parts)
            for note in (*_labels(chosen, parts, official), *_subjects(chosen, parts), *_empty_parts(parts)):
                notes[note].append(name)
        except UserError as error:
            raise UserError(f"In {name}: {error}" if len(pairs) > 1 else str(error)) from None
    return [f"In {some(names)}: {note}" if len(pairs) > 1 else note for note, names in notes.items()]


def _refuse_shared_frames(clips: pa.Table, files: np.ndarray, parts: dict[str, np.ndarray]) -> None:
    for usable, starts, ends in comparable_spans(clips):
        for a, b in combinations(PARTS, 2):
            if found := shared_frames(files, starts, ends, parts[a] & usable, parts[b] & usable):
                raise UserError(
                    f"A {_PART_WORDS[a]} clip ({where(clips, found[0])}) and a {_PART_WORDS[b]} clip "
                    f"({where(clips, found[1])}) share frames of {clips['video'][found[0]].as_py()}. "
                    "Put them in one part, or give spans that do not overlap (the end is exclusive)."
                )


def _also_in(column: pa.ChunkedArray, rows: np.ndarray, other_rows: np.ndarray) -> np.ndarray:
    """Those of `rows` whose value occurs in `other_rows` too."""
    found = np.zeros_like(rows)
    found[rows] = flags(pc.is_in(column.filter(rows), column.filter(other_rows), skip_nulls=True))
    return found


def _refuse_shared_events(clips: pa.Table, parts: dict[str, np.ndarray]) -> None:
    for b, a in combinations(reversed(PARTS), 2):
        shared = _also_in(clips["event"], parts[a], parts[b])
        if shared.any():
            one = int(shared.argmax())
            event = clips["event"][one]
            other = int((flags(pc.equal(clips["event"], event)) & parts[b]).argmax())
            raise UserError(
                f"The event {event.as_py()!r} is in {a} ({where(clips, one)}) and in {b} ({where(clips, other)}). "
                "An event is one moment on several cameras: put its clips in one part, or name the events apart."
            )


def _labels(clips: pa.Table, parts: dict[str, np.ndarray], official: bool) -> Iterator[str]:
    if not parts["train"].any():
        if not official:
            raise UserError(
                f"No clip is in the part train (the first clip: {where(clips, 0)}). "
                "Add training clips, or leave the parts out to have them drawn."
            )
        return
    for part in ("test", "val"):
        unseen = parts[part] & ~_also_in(clips["label"], parts[part], parts["train"])
        if not unseen.any():
            continue
        labels = some(map(repr, distinct(clips["label"].filter(unseen))))
        if not official:
            first = int(unseen.argmax())
            raise UserError(
                f"{where(clips, first)}: the label {clips['label'][first].as_py()!r} is on a {_PART_WORDS[part]} clip "
                f"and on no training clip (all such labels: {labels}). "
                "Correct its spelling, give it training clips, or remove its clips."
            )
        yield f"These {_PART_WORDS[part]} classes have no training clips, so no probe can learn them: {labels}."


def _subjects(clips: pa.Table, parts: dict[str, np.ndarray]) -> Iterator[str]:
    for part in ("test", "val"):
        shared = distinct(clips["subject"].filter(_also_in(clips["subject"], parts[part], parts["train"])))
        if shared:
            yield (
                f"These subjects are in both train and {part}, so {_PART_WORDS[part]} accuracy does not measure "
                f"new people: {some(shared)}."
            )


def _empty_parts(parts: dict[str, np.ndarray]) -> Iterator[str]:
    consequences = {
        "train": "no probe can be trained",
        "val": "training runs its full schedule and keeps the last epoch",
        "test": "there is no test accuracy",
    }
    for part, consequence in consequences.items():
        if not parts[part].any():
            yield f"There are no {_PART_WORDS[part]} clips, so {consequence}."


def repeated_clips(clips: pa.Table, files: np.ndarray) -> list[str]:
    """A note if one span of one video is listed twice in a task and split, whether with one label or two."""
    rows = np.flatnonzero(np.bincount(files)[files] > 1)
    keys = ["task", "split", "start_frame", "end_frame", "start_seconds", "end_seconds"]
    spans = clips.select(keys).take(rows).append_column("file", [files[rows]]).append_column("index", [rows])
    groups = spans.group_by([*keys, "file"]).aggregate([("index", "min"), ("index", "max")])
    first, last = groups["index_min"].to_numpy(), groups["index_max"].to_numpy()
    twice = np.flatnonzero(first < last)
    if not twice.size:
        return []
    one = twice[first[twice].argmin()]
    several = pc.any(pc.not_equal(clips["label"].take(first[twice]), clips["label"].take(last[twice]))).as_py()
    return [
        f"{len(spans) - len(groups):,} clips repeat another's video and span, and are kept. "
        f"{'Some so have several labels at once, of which a probe can get only one right. ' * several}"
        f"For example: {where(clips, first[one])} and {where(clips, last[one])}."
    ]


def overlapping_labels(clips: pa.Table, files: np.ndarray) -> list[str]:
    """A note if spans of one video overlap and differ in their labels, which annotation tools allow."""
    labels = codes(clips["label"])
    timelines = np.unique(
        np.stack([files, codes(clips["task"]), clips["split"].to_numpy()]), axis=1, return_inverse=True
    )[1]
    videos: set[str] = set()
    for rows, starts, ends in comparable_spans(clips):
        one, other = np.flatnonzero(rows)[overlap_links(timelines[rows], starts[rows], ends[rows])]
        videos.update(clips["video"].take(one[labels[one] != labels[other]]).to_pylist())
    note = f"Clips of different classes overlap, giving several labels at once, in {some(sorted(videos), 3)}."
    return [f"{note} Each clip is kept with its own label."] * bool(videos)


def lacking_classes_note(
    manifest: Manifest, task: str, views: Sequence[str] = (), splits: Sequence[int] = ()
) -> str | None:
    """Which views have no test clips of classes that other views have. Empty `views` or `splits` means every one."""
    if len(views or manifest.views) < 2:
        return None
    table = manifest.table
    tests = table.filter(pc.and_(pc.equal(table["task"], task), pc.equal(table["part"], "test")))
    tested: dict[int, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for row in tests.group_by(["split", "view", "label"]).aggregate([]).to_pylist():
        if (not splits or row["split"] in splits) and (not views or row["view"] in views):
            tested[row["split"]][row["view"]].add(row["label"])
    gaps = []
    for split, of_view in sorted(tested.items()):
        classes = set().union(*of_view.values())
        gaps += [
            f"{view} in split {split} ({some(sorted(classes - found), 3)})"
            for view, found in sorted(of_view.items())
            if found != classes
        ]
    if not gaps:
        return None
    of_task = f" of {task}" * (len(manifest.tasks) > 1)
    return (
        f"Some views lack test clips of some classes{of_task}: {some(gaps, 12, '; ')}. "
        "Their balanced accuracy is over the classes that they have, and each weighs as much as any other view."
    )
