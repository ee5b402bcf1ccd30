"""The search: every way to tile the video with clips of the lengths seen in training, weighed by how well it fits.

A frame's probabilities are the mean over all tilings, by the forward-backward algorithm. On validation clips that
labels more frames right than the best tiling alone. No order of actions is preferred to any other.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import logsumexp, softmax

from tmask_cache.predict.windows import Tiles

# All were set on joined validation clips.
_SHARPNESS = 1.5
_LIKENESS_WEIGHT = 2.0
_COST_OF_A_CUT = 2.0


def search(tiles: Tiles, logits: np.ndarray, likeness: Sequence[np.ndarray]) -> np.ndarray:
    """[cells, classes], from the windows' calibrated logits and any measures of how much each tile is a whole clip."""
    chances = tile_chances(tiles.lengths, _tile_scores(tiles, logits, likeness))
    cells = len(tiles.cuts) - 1
    changes = np.zeros((cells + 2 * tiles.lengths[-1], logits.shape[1]))
    for length, chance, windows in zip(tiles.lengths, chances, tiles.windows, strict=True):
        share = chance[:, None] * softmax(logits[windows].mean(1), axis=1)
        changes[tiles.lengths[-1] + 1 - length :][: len(share)] += share
        changes[tiles.lengths[-1] + 1 :] -= share
    return changes.cumsum(0)[tiles.lengths[-1] :][:cells].clip(0, 1)


def _tile_scores(tiles: Tiles, logits: np.ndarray, likeness: Sequence[np.ndarray]) -> np.ndarray:
    """[lengths, ends]. A tile scores for each cell that it covers, so no tiling gains by having more tiles."""
    cells, ends = len(tiles.cuts) - 1, np.arange(1, tiles.windows.shape[1] + 1)
    covered = (
        (np.minimum(ends, cells) - np.maximum(ends - tiles.lengths[:, None], 0)).clip(0) * _SHARPNESS / tiles.usual
    )
    alike = _LIKENESS_WEIGHT * _standardised(sum(map(_standardised, likeness), np.zeros_like(covered)))
    # Training fixes only the differences between logits, so their mean says nothing about a class.
    centred = logits - logits.mean(1, keepdims=True)
    evidence = [
        logsumexp(share[:, None] * centred[windows].mean(1), axis=1)
        for share, windows in zip(covered, tiles.windows, strict=True)
    ]
    return np.where(covered > 0, np.stack(evidence) + covered * alike - _COST_OF_A_CUT, -np.inf)


def _standardised(values: np.ndarray) -> np.ndarray:
    return (values - values.mean()) / (values.std() or 1)


def tile_chances(lengths: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """The probability of each tile, where a tiling's is proportional to the exponential of its tiles' scores.

    `scores[n, k]` is for the tile of `lengths[n]` cells that ends with cell k. k runs on for as long as the longest
    tile still covers a cell.
    """
    longest, count = int(lengths[-1]), scores.shape[1]
    cells, rows = count - longest + 1, np.arange(len(lengths))
    # By cut, from `longest` before the first cell: all that can come before it, and all that can come after it.
    before, after = np.zeros((2, longest + count + 1))
    for cut in range(1, cells):
        before[longest + cut] = np.logaddexp.reduce(before[longest + cut - lengths] + scores[:, cut - 1])
    for cut in range(cells - 1, 0, -1):
        after[longest + cut] = np.logaddexp.reduce(after[longest + cut + lengths] + scores[rows, cut + lengths - 1])
    ends = np.arange(1, count + 1)
    starts = ends - lengths[:, None]
    through = np.where(starts < cells, before[longest + starts] + scores + after[longest + ends], -np.inf)
    return np.exp(through - logsumexp(through[starts <= 0]))
