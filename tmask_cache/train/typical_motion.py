"""How whole training clips move on average. `predict` searches for stretches of a video that move alike."""

from weakref import WeakKeyDictionary

import numpy as np
import torch

from tmask_cache.cache.identity import Identity
from tmask_cache.data.clips import CachedClips
from tmask_cache.manifest.sampling import spread
from tmask_cache.probes.catalogue import probe_class
from tmask_cache.probes.flow import scaled_motion
from tmask_cache.probes.motion import describe_motion, motion_widths
from tmask_cache.probes.tempo import TempoProbe
from tmask_cache.runs.identity import ZERO_SHOT, RunIdentity

_CLIPS = 48
# The runs of a sweep share their clips. Weak, since clips that stay alive keep their cache from being removed.
_KNOWN: WeakKeyDictionary[CachedClips, str] = WeakKeyDictionary()


def searches_by_motion(identity: RunIdentity, backbone: Identity) -> bool:
    """`tempo`'s embedding of a spread clip holds all its motion, so that needs no other measure."""
    if backbone.is_pixels or backbone.by_window or identity.frames < 2 or identity.kind == ZERO_SHOT:
        return False
    probe = probe_class(identity.probe)
    return probe.attends_between_tokens or (issubclass(probe, TempoProbe) and identity.sampling == "window")


def typical_motion(data: CachedClips, token_rms: float) -> str:
    """A direction, as int8 in hexadecimal."""
    if data not in _KNOWN:
        clips, pools = data.train.clips, data.train.clips.pools
        chosen = np.random.default_rng(0).permutation(len(clips))[:_CLIPS]
        rows = clips.rows[0, spread(pools.firsts[chosen], pools.sizes[chosen], pools.window)]
        motion = torch.cat([describe_motion(torch.from_numpy(data.cache.tokens_in(one))[None]) for one in rows])
        mean = scaled_motion(motion / token_rms, motion_widths(pools.window)).mean(0).numpy()
        _KNOWN[data] = np.rint(127 * mean / (np.abs(mean).max() or 1)).astype(np.int8).tobytes().hex()
    return _KNOWN[data]
