"""For a video backbone: from the rows that were claimed to the frames to decode, and back to whole windows."""

import numpy as np
import torch

from tmask_cache.cache.index import KeyLookup
from tmask_cache.extract.feed import Decoded


class WindowInputs:
    """`keys` name the rows of whole windows, and `windows` [windows, frames, 3] the frames of each."""

    def __init__(self, keys: np.ndarray, windows: np.ndarray) -> None:
        self.steps = len(keys) // len(windows)
        self._lookup, self._windows = KeyLookup(keys[:: self.steps]), windows

    def to_decode(self, keys: np.ndarray) -> np.ndarray:
        """Each frame of these rows' windows once, in the order in which a decoder meets them."""
        frames = self._frames(keys)
        frames = frames[np.lexsort((frames[:, 2], frames[:, 0]))]
        return np.asarray(frames[KeyLookup(frames).distinct()])

    def assemble(self, keys: np.ndarray, decoded: Decoded) -> Decoded:
        """The rows' keys, with pixels [windows, frames, size, size, 3]."""
        keys = keys[~np.isin(keys[:, 0], list(decoded.failures))]
        places = KeyLookup(decoded.keys).find(self._frames(keys)).reshape(-1, self._windows.shape[1])
        return Decoded(keys, [pixels[torch.from_numpy(places)] for pixels in decoded.squares], decoded.failures)

    def _frames(self, keys: np.ndarray) -> np.ndarray:
        return np.asarray(self._windows[self._lookup.find(keys[:: self.steps])].reshape(-1, 3))
