"""Frame strips for the report. They need the videos, so they are saved once and outlive them."""

import numpy as np
import pyarrow as pa

from tmask_cache.cache.choice import cache_paths
from tmask_cache.cache.reader import TokenCache
from tmask_cache.errors import UserError
from tmask_cache.manifest.clips import SCHEMA, Manifest
from tmask_cache.manifest.sampling import sample_clips
from tmask_cache.report.methods import grouped
from tmask_cache.report.outcomes import scored_clips
from tmask_cache.report.strips import Strip, load_strips, save_strips
from tmask_cache.runs.record import Run
from tmask_cache.settings import Sampling
from tmask_cache.system.progress import log
from tmask_cache.workspace import Workspace

_FRAMES = 8


def make_strips(workspace: Workspace, manifest: Manifest, run: Run) -> None:
    """Save a strip for each view that lacks one, where its video and the run's cache are at hand."""
    assert run.test
    strips = {strip.view: strip for strip in load_strips(workspace, run)}
    clips = [clip for clip in _examples(run) if clip["view"] not in strips and manifest.path(clip["video"]).exists()]
    if not clips:
        return
    before = len(strips)
    for clip in clips:
        try:
            caches = (TokenCache(path) for path in cache_paths(workspace))
            if cache := next((own for own in caches if own.identity.fingerprint == run.cache_fingerprint), None):
                strips[clip["view"]] = _strip(manifest, cache, run, clip)
        except UserError as error:
            log.info(f"No frame strip for {clip['view']}: {error}")
    if len(strips) > before:
        save_strips(workspace, run, [strips[view] for view in run.test.views if view in strips])


def _examples(run: Run) -> list[dict]:
    """One test clip per view: a full one that is masked as much as is typical, and the same event where filmed."""
    columns = ["video", "start_frame", "end_frame", "view", "event", "label", "short", "masked_share"]
    views = grouped(scored_clips(run).select(columns).to_pylist(), lambda clip: clip["view"])
    examples: list[dict] = []
    for view in run.test.views if run.test else ():
        typical = np.median([clip["masked_share"] for clip in views[view]])
        event = examples[0]["event"] if examples else None
        ranks = [
            (event is not None and clip["event"] != event, clip["short"], abs(clip["masked_share"] - typical))
            for clip in views[view]
        ]
        examples.append(views[view][ranks.index(min(ranks))])
    return examples


def _strip(manifest: Manifest, cache: TokenCache, run: Run, clip: dict) -> Strip:
    # Slow to import, and a report whose strips are saved or whose videos are gone needs none of them.
    import torch

    from tmask_cache.extract.sources import identify
    from tmask_cache.tmask.distance import token_distances
    from tmask_cache.tmask.masks import temporal_mask
    from tmask_cache.video.decode import FrameReader
    from tmask_cache.video.pixels import Resizer
    from tmask_cache.video.timeline import Timeline

    name, path = clip["video"], manifest.path(clip["video"])
    video = cache.videos.get(name)
    if video is None or identify(name, path, video).id != video.id:
        raise UserError(f"{path} is not the video that was encoded.")
    sampling = Sampling(**{key: run.settings[key] for key in Sampling.model_fields})
    _, pools = sample_clips(pa.Table.from_pylist([clip], SCHEMA), {name: video.microseconds}, sampling)
    window = pools.frames[pools.test_windows()[0, 1] :][: pools.window]
    assert run.tau is not None
    keep = temporal_mask(token_distances(torch.from_numpy(cache.tokens(name, window))), run.tau).numpy()
    shown = np.unique(np.linspace(0, len(window) - 1, _FRAMES).round().astype(int))
    frames, places = np.unique(window[shown], return_inverse=True)
    resize = Resizer(cache.identity.image_size, cache.identity.encoding.fit)
    with FrameReader(path, Timeline(video.microseconds, video.seek)) as reader:
        pixels = np.stack([resize(picture).copy() for picture in reader.read(frames.tolist())])
    return Strip(clip["view"], clip["label"], name, window[shown].tolist(), pixels[places], keep[shown])
