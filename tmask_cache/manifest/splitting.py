"""Seeded parts and folds for clips that come without them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tmask_cache.errors import UserError, some
from tmask_cache.manifest.checks import comparable_spans
from tmask_cache.manifest.clips import Draw, codes, distinct, flags
from tmask_cache.manifest.draft import with_column
from tmask_cache.manifest.leaks import overlap_links
from tmask_cache.manifest.reimport import CLIP_KEY, row_ids
from tmask_cache.manifest.sheet import check_rows
from tmask_cache.settings import PARTS

MAX_FOLDS = 1000
TEST_SHARE = 1 / 5
VAL_SHARE = 1 / 6  # Of what the test leaves.
_TRAIN, _VAL, _TEST = range(3)
_NEW = -1
_SWAPS = 5000


@dataclass(frozen=True)
class _Groups:
    """Sets of clips that must stay in one part."""

    unit: str
    of_clip: np.ndarray
    stratum: np.ndarray
    # Each (group, label) that occurs, once, sorted by group; group g's pairs begin at offsets[g].
    pair_group: np.ndarray
    pair_label: np.ndarray
    offsets: np.ndarray

    def __len__(self) -> int:
        return len(self.stratum)

    def labels(self, group: int) -> np.ndarray:
        return self.pair_label[self.offsets[group] : self.offsets[group + 1]]

    def per_label(self, chosen: np.ndarray) -> np.ndarray:
        """For each label, how many of the chosen groups have it."""
        return np.bincount(self.pair_label[chosen[self.pair_group]], minlength=self.pair_label.max() + 1)

    def shuffled(self, chosen: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The chosen groups, stratum by stratum, in random order within each."""
        order = rng.permutation(np.flatnonzero(chosen))
        return order[np.argsort(self.stratum[order], kind="stable")]


def assign_parts(
    clips: pa.Table, files: np.ndarray, draw: Draw, earlier: pa.Table | None = None
) -> tuple[pa.Table, list[str]]:
    """The clips with parts, repeated once for each fold, and notes that say how they were drawn.

    Groups that have parts in the `earlier` manifest keep them, and the others fill the parts that fall short.
    """
    seed, folds = draw
    if not 0 <= seed < 2**32:
        raise UserError(f"The seed is {seed}. Give a whole number from 0 to {2**32 - 1}.")
    if folds is not None and not 2 <= folds <= MAX_FOLDS:
        raise UserError(f"--folds is {folds}. Give a number from 2 to {MAX_FOLDS}.")
    check_rows(f"The manifest with {folds} folds", len(clips) * (folds or 1))
    groups = _group(clips, files)
    if (len(groups) < folds) if folds else (len(clips) < 2):
        remedy = "Ask for fewer folds." if len(groups) > 1 else "Add more videos, or a part column."
        raise UserError(
            f"The clips fall into {len(groups)} independent group(s) by {groups.unit}; "
            f"{f'{folds} folds need' if folds else 'a split needs'} at least {folds or 2}. {remedy}"
        )
    rng = np.random.default_rng(seed)
    everyone = np.ones(len(groups), bool)
    lone = groups.per_label(everyone) < 2
    before, notes = _earlier_parts(clips, groups, earlier, folds or 1)
    if folds:
        _refuse_lone_labels(clips, groups, lone)
        fold_of = _deal(groups, folds, rng, np.where(before[0] == _NEW, _NEW, (before == _TEST).argmax(0)))
        tests = [fold_of == fold for fold in range(folds)]
    else:
        tests = [_hold_out(groups, everyone, TEST_SHARE, 2, rng, before[0], _TEST)]
        if not tests[0].any() and lone.any():
            if groups.unit == "subject" and len(groups) > 1:
                _refuse_lone_labels(clips, groups, lone)
            notes.append(
                f"No clip could be held out for a test, since some classes occur with one {groups.unit} only: "
                f"{_label_names(clips, lone)}. Add more videos, or give the parts yourself."
            )
    splits = []
    for split, test in enumerate(tests):
        val = _hold_out(groups, ~test, VAL_SHARE, 3, rng, before[split], _VAL)
        part = np.where(test, _TEST, np.where(val, _VAL, _TRAIN))
        parted = with_column(clips, "part", pa.array(PARTS).take(part[groups.of_clip]))
        splits.append(with_column(parted, "split", pa.repeat(split, len(clips))))
    return pa.concat_tables(splits), _describe(splits[0], groups.unit, seed, folds) + notes


def _earlier_parts(
    clips: pa.Table, groups: _Groups, earlier: pa.Table | None, splits: int
) -> tuple[np.ndarray, list[str]]:
    """[splits, groups]: each group's earlier part, or _NEW; and notes."""
    if earlier is None:
        return np.full((splits, len(groups)), _NEW), []
    # One bit for each part that a group was in. Its clips say best; failing those, its person, event or video; and
    # failing that, the name of a file that has gone, since it may have moved to another folder.
    was_in = np.zeros((splits, len(groups)), np.uint8)
    gone = earlier.filter(pc.invert(pc.is_in(earlier["video"], clips["video"].combine_chunks())))
    for known, key in ((earlier, CLIP_KEY), (earlier, [groups.unit]), (gone, ["name", "label"]), (gone, ["name"])):
        unknown = (was_in.max(0) == 0)[groups.of_clip]
        if key[0] == groups.unit:
            unknown &= flags(clips[groups.unit].is_valid())
        if unknown.any() and len(known):
            old, new = row_ids(_with_names(known, key), _with_names(clips.filter(unknown), key), key)
            bits = np.zeros((splits, max(old.max(), new.max()) + 1), np.uint8)
            part_of = pc.index_in(known["part"], pa.array(PARTS)).to_numpy()
            np.bitwise_or.at(bits, (known["split"].to_numpy(), old), (1 << part_of).astype(np.uint8))
            for split in range(splits):
                np.bitwise_or.at(was_in[split], groups.of_clip[unknown], bits[split, new])
    parts = np.select([was_in == 1 << part for part in range(len(PARTS))], range(len(PARTS)), _NEW)
    torn = was_in.any(0) & (parts == _NEW).any(0)
    parts[:, torn] = _NEW
    notes = []
    if (new_clips := (parts[0] == _NEW)[groups.of_clip].sum()) < len(clips) and (new_clips or _TEST not in parts):
        notes.append(
            f"{len(clips) - new_clips:,} clips keep the parts of the earlier import, and {new_clips:,} were placed "
            "around them. Another --seed draws all of them anew."
        )
    if torn.any():
        names = some(distinct(clips[groups.unit].filter(torn[groups.of_clip])))
        notes.append(f"These now join clips that were in different parts, and so were drawn anew: {names}.")
    return parts, notes


def _with_names(clips: pa.Table, key: Sequence[str]) -> pa.Table:
    """With each video's `name`, which has no folder and no suffix, if the key needs it."""
    if "name" not in key:
        return clips
    return clips.append_column("name", pc.replace_substring_regex(clips["video"], r"^.*/|\.[^./]*$", ""))


def _group(clips: pa.Table, files: np.ndarray) -> _Groups:
    # Slow to import, and only clips without parts need it.
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    subjects, events = codes(clips["subject"]), codes(clips["event"])
    if subjects.max() < 1:  # One person cannot be split by subject.
        subjects = np.full_like(subjects, -1)
    # Tables often name a video's one person in its first row only.
    named = np.full((2, files.max() + 1), [[len(clips)], [-1]])
    np.minimum.at(named[0], files[subjects >= 0], subjects[subjects >= 0])
    np.maximum.at(named[1], files, subjects)
    subjects = np.where((named[0] == named[1])[files], named[1, files], subjects)
    unit = "subject" if subjects.max() >= 0 else "event" if events.max() >= 0 else "video"

    # A graph whose nodes are subjects, events and videos: each clip sits on the first of these that it has.
    event_nodes = events + subjects.max() + 1
    video_nodes = files + subjects.max() + events.max() + 2
    nodes = np.where(subjects >= 0, subjects, np.where(events >= 0, event_nodes, video_nodes))
    links = [np.stack([nodes, event_nodes])[:, events >= 0]]
    if unit != "video":
        spans = list(comparable_spans(clips))
        links += [nodes[rows][overlap_links(files[rows], starts[rows], ends[rows])] for rows, starts, ends in spans]
        if len(spans) == 2:  # Where one video mixes frames and seconds, any two of its clips may overlap.
            mixed = np.isin(files, np.intersect1d(files[~spans[0][0]], files[~spans[1][0]]))
            links.append(np.stack([nodes, video_nodes])[:, mixed])
    else:
        links.append(nodes[_same_moments(clips)])
    edges, size = np.concatenate(links, axis=1), video_nodes.max() + 1
    graph = coo_array((np.ones(edges.shape[1], bool), tuple(edges)), shape=(size, size))
    of_clip = np.unique(connected_components(graph, directed=False)[1][nodes], return_inverse=True)[1]

    labels = codes(_classes(clips))
    pairs = np.sort(of_clip * (labels.max() + 1) + labels)
    pair_group, pair_label = np.divmod(pairs[np.diff(pairs, prepend=-1) > 0], labels.max() + 1)
    offsets = np.searchsorted(pair_group, np.arange(of_clip.max() + 2))
    # A video or event stands for its rarest class. People do most classes, so they form one stratum.
    rarity = np.argsort(np.argsort(np.bincount(pair_label), kind="stable"))
    stratum = np.minimum.reduceat(rarity[pair_label], offsets[:-1])
    if unit == "subject" or np.bincount(stratum).max() < 2:
        stratum[:] = 0
    return _Groups(unit, of_clip, stratum, pair_group, pair_label, offsets)


def _same_moments(clips: pa.Table) -> np.ndarray:
    """Pairs of clips [2, links] that differ in their view alone. A span that one view repeats marks no moment."""
    views = codes(clips["view"])
    timed = np.flatnonzero(
        flags(pc.coalesce(clips["start_seconds"], clips["start_frame"].cast(pa.float64())).is_valid())
    )
    if not views.max() or not timed.size:
        return np.empty((2, 0), int)
    moments = row_ids(clips.slice(0, 0), clips.take(timed), ["task", "label", *CLIP_KEY[1:]])[1]
    order = np.lexsort((views[timed], moments))
    rows, moments = timed[order], moments[order]
    same = moments[1:] == moments[:-1]
    repeated = moments[1:][same & (np.diff(views[rows]) == 0)]
    return np.stack([rows[:-1], rows[1:]])[:, same & ~np.isin(moments[1:], repeated)]


def _hold_out(
    groups: _Groups,
    pool: np.ndarray,
    share: float,
    fewest: int,
    rng: np.random.Generator,
    before: np.ndarray,
    part: int,
) -> np.ndarray:
    """A share of each stratum that has `fewest` groups or more, never taking a class's last group from the pool.

    It starts from the groups that were in this `part` `before`, and adds only new ones.
    """
    order = groups.shuffled(pool, rng)
    sizes = np.bincount(groups.stratum[order], minlength=groups.stratum.max() + 1)
    kept = before == part
    quota = np.where(sizes >= fewest, np.maximum(1, np.round(sizes * share)), 0).astype(int)
    quota -= np.bincount(groups.stratum[kept], minlength=len(sizes))
    order = order[before[order] == _NEW]
    strata = groups.stratum[order]
    held = kept.copy()
    held[order] = np.arange(len(order)) - np.searchsorted(strata, strata) < quota[strata]
    left = groups.per_label(pool & ~kept)
    if np.array_equal(groups.per_label(pool & ~held) > 0, left > 0):
        return held
    for group, stratum in zip(order.tolist(), strata.tolist(), strict=True):
        if quota[stratum] > 0 and left[groups.labels(group)].min() > 1:
            left[groups.labels(group)] -= 1
            quota[stratum] -= 1
            kept[group] = True
    return kept


def _deal(groups: _Groups, folds: int, rng: np.random.Generator, before: np.ndarray) -> np.ndarray:
    """Deal the new groups into the smallest folds, then swap them until no class lies wholly in one fold."""
    fold_of, new = before.copy(), before == _NEW
    rounds, turns = np.divmod(np.arange(len(groups)), folds)
    open_turns = turns[rounds >= np.bincount(before[~new], minlength=folds)[turns]]
    fold_of[groups.shuffled(new, rng)] = open_turns[: new.sum()]
    counts = np.stack([groups.per_label(fold_of == fold) for fold in range(folds)], axis=1)
    movable = groups.per_label(new) > 0
    confined = movable & (np.count_nonzero(counts, axis=1) < 2)

    def move(group: int, fold: int) -> None:
        if new[group]:
            labels = groups.labels(group)
            counts[labels, fold_of[group]] -= 1
            counts[labels, fold] += 1
            fold_of[group] = fold
            confined[labels] = np.count_nonzero(counts[labels], axis=1) < 2

    for _ in range(_SWAPS):
        faults = confined.sum()
        if not faults:
            break
        with_label = groups.pair_group[groups.pair_label == rng.choice(np.flatnonzero(confined))]
        one, other = rng.choice(with_label[new[with_label]]), int(rng.integers(len(groups)))
        here, there = fold_of[one], fold_of[other]
        move(one, there)
        move(other, here)
        # A worse swap is kept now and then, to get out of a dead end.
        if confined.sum() > faults and rng.random() > 0.1:
            move(one, here)
            move(other, there)
    return fold_of


def _classes(clips: pa.Table) -> pa.ChunkedArray:
    """Two tasks may use one label for different things."""
    several = len(distinct(clips["task"])) > 1
    return pc.binary_join_element_wise(clips["task"], clips["label"], "/") if several else clips["label"]


def _label_names(clips: pa.Table, chosen: np.ndarray) -> str:
    return some(map(repr, np.array(distinct(_classes(clips)), object)[chosen]))


def _refuse_lone_labels(clips: pa.Table, groups: _Groups, lone: np.ndarray) -> None:
    if lone.any():
        raise UserError(
            f"Each of these classes occurs with one {groups.unit} only, so it cannot be both trained and tested: "
            f"{_label_names(clips, lone)}. Add clips of these classes, remove them, or give the parts yourself."
        )


def _describe(clips: pa.Table, unit: str, seed: int, folds: int | None) -> list[str]:
    if folds:
        notes = [
            f"Made {folds} folds by {unit} with seed {seed}: each clip is tested in one of splits 0 to {folds - 1}."
        ]
    else:
        rows = {part: clips["subject"].filter(pc.equal(clips["part"], part)) for part in PARTS}
        counts = ", ".join(f"{len(subjects):,} {part}" for part, subjects in rows.items())
        notes = [f"No parts were given, so the clips were split by {unit} with seed {seed}: {counts}."]
        if unit == "subject":
            notes[0] += f" Test subjects: {some(distinct(rows['test'])) or 'none named'}."
    if unit != "video" and clips[unit].null_count:
        instead = "with their video's one subject, or else by video" if unit == "subject" else "by video"
        notes.append(f"{clips[unit].null_count:,} clips name no {unit}, and were split {instead}.")
    if unit == "video" and len(distinct(clips["view"])) > 1:
        notes.append(
            "With no subject or event column, one moment may be in train on one camera and in test on another."
        )
    return notes
