"""Seeded parts and folds for clips that come without them."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tmask_cache.errors import UserError, some
from tmask_cache.manifest.checks import comparable_spans
from tmask_cache.manifest.clips import codes, distinct
from tmask_cache.manifest.draft import with_column
from tmask_cache.manifest.leaks import overlap_links
from tmask_cache.manifest.sheet import check_rows
from tmask_cache.settings import PARTS

MAX_FOLDS = 1000
TEST_SHARE = 1 / 5
VAL_SHARE = 1 / 6  # Of what the test leaves.
_TRAIN, _VAL, _TEST = range(3)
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


def assign_parts(clips: pa.Table, files: np.ndarray, seed: int, folds: int | None) -> tuple[pa.Table, list[str]]:
    """The clips with parts, repeated once for each fold, and notes that say how they were drawn."""
    if not 0 <= seed < 2**32:
        raise UserError(f"The seed is {seed}. Give a whole number from 0 to {2**32 - 1}.")
    if folds is not None and not 2 <= folds <= MAX_FOLDS:
        raise UserError(f"--folds is {folds}. Give a number from 2 to {MAX_FOLDS}.")
    check_rows(f"The manifest with {folds} folds", len(clips) * (folds or 1))
    groups = _group(clips, files)
    if len(groups) < (folds or 2):
        remedy = "Ask for fewer folds." if len(groups) > 1 else "Add more videos, or a part column."
        raise UserError(
            f"The clips fall into {len(groups)} independent group(s) by {groups.unit}; "
            f"{f'{folds} folds need' if folds else 'a split needs'} at least {folds or 2}. {remedy}"
        )
    rng = np.random.default_rng(seed)
    everyone = np.ones(len(groups), bool)
    if folds:
        _refuse_lone_labels(clips, groups, groups.per_label(everyone) < 2)
        fold_of = _deal(groups, folds, rng)
        tests = [fold_of == fold for fold in range(folds)]
    else:
        tests = [_hold_out(groups, everyone, TEST_SHARE, 2, rng)]
        if not tests[0].any():
            _refuse_lone_labels(clips, groups, groups.per_label(everyone) < 2)
    splits = []
    for split, test in enumerate(tests):
        part = np.where(test, _TEST, np.where(_hold_out(groups, ~test, VAL_SHARE, 3, rng), _VAL, _TRAIN))
        parted = with_column(clips, "part", pa.array(PARTS).take(part[groups.of_clip]))
        splits.append(with_column(parted, "split", pa.repeat(split, len(clips))))
    return pa.concat_tables(splits), _describe(splits[0], groups.unit, seed, folds)


def _group(clips: pa.Table, files: np.ndarray) -> _Groups:
    # Slow to import, and only clips without parts need it.
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    subjects, events = codes(clips["subject"]), codes(clips["event"])
    if subjects.max() < 1:  # One person cannot be split by subject.
        subjects = np.full_like(subjects, -1)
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
    edges, size = np.concatenate(links, axis=1), video_nodes.max() + 1
    graph = coo_array((np.ones(edges.shape[1], bool), tuple(edges)), shape=(size, size))
    of_clip = np.unique(connected_components(graph, directed=False)[1][nodes], return_inverse=True)[1]

    labels = codes(clips["label"])
    pairs = np.sort(of_clip * (labels.max() + 1) + labels)
    pair_group, pair_label = np.divmod(pairs[np.diff(pairs, prepend=-1) > 0], labels.max() + 1)
    offsets = np.searchsorted(pair_group, np.arange(of_clip.max() + 2))
    # A video or event stands for its rarest class. People do most classes, so they form one stratum.
    rarity = np.argsort(np.argsort(np.bincount(pair_label), kind="stable"))
    stratum = np.minimum.reduceat(rarity[pair_label], offsets[:-1])
    if unit == "subject" or np.bincount(stratum).max() < 2:
        stratum[:] = 0
    return _Groups(unit, of_clip, stratum, pair_group, pair_label, offsets)


def _hold_out(groups: _Groups, pool: np.ndarray, share: float, fewest: int, rng: np.random.Generator) -> np.ndarray:
    """A share of each stratum that has `fewest` groups or more, never taking a class's last group from the pool."""
    order = groups.shuffled(pool, rng)
    strata = groups.stratum[order]
    sizes = np.bincount(strata)
    quota = np.where(sizes >= fewest, np.maximum(1, np.round(sizes * share)), 0).astype(int)
    held = np.zeros_like(pool)
    held[order] = np.arange(len(order)) - (np.cumsum(sizes) - sizes)[strata] < quota[strata]
    left = groups.per_label(pool)
    if np.array_equal(groups.per_label(pool & ~held) > 0, left > 0):
        return held
    held[:] = False
    for group, stratum in zip(order.tolist(), strata.tolist(), strict=True):
        if quota[stratum] and left[groups.labels(group)].min() > 1:
            left[groups.labels(group)] -= 1
            quota[stratum] -= 1
            held[group] = True
    return held


def _deal(groups: _Groups, folds: int, rng: np.random.Generator) -> np.ndarray:
    """Deal the groups into folds, then swap them until no class lies wholly in one fold."""
    fold_of = np.empty(len(groups), int)
    fold_of[groups.shuffled(np.ones(len(groups), bool), rng)] = np.arange(len(groups)) % folds
    counts = np.stack([groups.per_label(fold_of == fold) for fold in range(folds)], axis=1)
    confined = np.count_nonzero(counts, axis=1) < 2

    def move(group: int, fold: int) -> None:
        labels = groups.labels(group)
        counts[labels, fold_of[group]] -= 1
        counts[labels, fold] += 1
        fold_of[group] = fold
        confined[labels] = np.count_nonzero(counts[labels], axis=1) < 2

    for _ in range(_SWAPS):
        before = confined.sum()
        if not before:
            break
        one = rng.choice(groups.pair_group[groups.pair_label == rng.choice(np.flatnonzero(confined))])
        other = int(rng.integers(len(groups)))
        here, there = fold_of[one], fold_of[other]
        move(one, there)
        move(other, here)
        # A worse swap is kept now and then, to get out of a dead end.
        if confined.sum() > before and rng.random() > 0.1:
            move(one, here)
            move(other, there)
    return fold_of


def _refuse_lone_labels(clips: pa.Table, groups: _Groups, lone: np.ndarray) -> None:
    if lone.any():
        labels = np.array(distinct(clips["label"]), object)[lone]
        raise UserError(
            f"Each of these classes occurs with one {groups.unit} only, so it cannot be both trained and tested: "
            f"{some(map(repr, labels))}. Add clips of these classes, remove them, or give the parts yourself."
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
        notes.append(f"{clips[unit].null_count:,} clips name no {unit}, and were split as if each had its own.")
    if unit == "video" and len(distinct(clips["view"])) > 1:
        notes.append(
            "With no subject or event column, one moment may be in train on one camera and in test on another."
        )
    return notes
