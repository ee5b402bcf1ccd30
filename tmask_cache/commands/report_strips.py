"""Frame strips for the report. They need the videos, so they are saved once and outlive them."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tmask_cache.cache.choice import cache_paths
from tmask_cache.cache.reader import TokenCache
from tmask_cache.data.clip_set import locate_clips
from tmask_cache.errors import UserError
from tmask_cache.manifest.clips import SCHEMA, Manifest, flags
from tmask_cache.report.strips import Strip, load_strips, save_strips
from tmask_cache.runs.code import Code
from tmask_cache.runs.record import Run
from tmask_cache.runs.scores import part_of
from tmask_cache.settings import Sampling
from tmask_cache.system.progress import log
from tmask_cache.workspace import Workspace

_FRAMES = 8


def make_strips(workspace: Workspace, manifest: Manifest, run: Run) -> None:
    """Save a strip for each view that lacks one, where its video and the run's cache are at hand."""
    assert run.test
    strips = {strip.view: strip for strip in load_strips(workspace, run)}
    clips = [clip for clip in _examples(run) if clip["view"] not in strips and manifest.path(clip["video"]).exists()]
    for clip in clips:
        try:
            caches = (TokenCache(path) for path in cache_paths(workspace))
            if cache := next((cache for cache in caches if cache.identity.fingerprint == run.cache_fingerprint), None):
                strips[clip["view"]] = _strip(manifest, cache, run, clip)
                save_strips(workspace, run, [strips[view] for view in run.test.views if view in strips])
        except Exception as error:  # A user's rule may raise anything, and a strip is not worth the whole report.
            log.info(f"No frame strip for {clip['view']}: {error}")


def _examples(run: Run) -> list[dict]:
    """One test clip per view: a full one that is masked as much as is typical, and the same event where filmed."""
    columns = ["video", "start_frame", "end_frame", "view", "event", "label", "short", "masked_share"]
    tested = part_of(run.predictions([*columns, "part"]), "test").select(columns)
    examples: list[dict] = []
    for view in run.test.views if run.test else ():
        clips = tested.filter(pc.equal(tested["view"], view))
        event, shares = examples[0]["event"] if examples else None, clips["masked_share"].to_numpy()
        elsewhere = ~flags(pc.equal(clips["event"], pa.scalar(event, pa.string())))
        best = np.lexsort((abs(shares - np.median(shares)), flags(clips["short"]), elsewhere))[0]
        examples += clips.slice(best, 1).to_pylist()
    return examples


def _strip(manifest: Manifest, cache: TokenCache, run: Run, clip: dict) -> Strip:
    # Slow to import, and a report whose strips are saved or whose videos are gone needs none of them.
    import torch

    from tmask_cache.data.windows import window_seeds
    from tmask_cache.extract.sources import identify
    from tmask_cache.tmask.distance import token_distances
    from tmask_cache.tmask.rules import Mask, rule_code
    from tmask_cache.video.decode import FrameReader
    from tmask_cache.video.pixels import Resizer
    from tmask_cache.video.timeline import Timeline

    name, path = clip["video"], manifest.path(clip["video"])
    video = cache.videos.get(name)
    if video is None or identify(name, path, video).content != video.content:
        raise UserError(f"{path} is not the video that was encoded.")
    s = run.identity
    if rule_code(s.mask) != Code.read(run.code).mask:
        raise UserError(f"The code of the mask {s.mask} has changed since {run.name} was trained.")
    clips, _ = locate_clips(pa.Table.from_pylist([clip], SCHEMA), cache, Sampling(**s.given(Sampling)))
    steps = clips.pools.sources[clips.pools.test_windows()[0, 1] :][: clips.pools.window]
    tokens, window = torch.from_numpy(cache.tokens(name, steps.ravel()))[None], steps[:, 0]
    seeds = window_seeds(s.seed, clips.videos, window[:1])
    keep = Mask(s.mask, s.mask_option, run.tau).keep(tokens, token_distances(tokens), seeds)[0].numpy()
    shown = np.unique(np.linspace(0, len(window) - 1, _FRAMES).round().astype(int))
    frames, places = np.unique(window[shown], return_inverse=True)
    resize = Resizer(cache.identity.image_size, cache.identity.encoding.fit)
    with FrameReader(path, Timeline.of(video)) as reader:
        pixels = np.stack([resize(picture).copy() for picture in reader.read(frames.tolist())])
    return Strip(clip["view"], clip["label"], name, window[shown].tolist(), pixels[places], keep[shown])
