"""Synthetic inputs for the benchmarks, so that they need no dataset and no download."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import torch

from tmask_cache.cache.identity import Identity
from tmask_cache.cache.layout import Layout
from tmask_cache.cache.quantise import to_stored
from tmask_cache.cache.videos import Video
from tmask_cache.cache.writer import Writer, create_cache, register
from tmask_cache.extract.plan import plan_frames
from tmask_cache.manifest.importing import import_csv
from tmask_cache.manifest.store import load_manifest
from tmask_cache.settings import Sampling
from tmask_cache.workspace import Workspace

CLASSES = 34
CLIP_FRAMES = 90
FPS = 30
TAU = 0.5
"""Masks 19% of a synthetic cache's tokens: a fifth of those after the first frame."""
_STATIC_SHARE = 0.2
_CLIPS_PER_VIDEO = 340
_SEGMENT_FRAMES = 60


def token_workspace(
    folder: Path, views: Mapping[str, Mapping[str, int]], patches: int, dim: int, shard_rows: int | None = None
) -> Workspace:
    """A workspace with these numbers of three-second clips, by view and part, and a cache of random tokens."""
    workspace, rows = Workspace(folder / "workspace"), ["video,label,view,part,start_frame,end_frame,subject,event"]
    videos: dict[str, Video] = {}
    times = np.arange(_CLIPS_PER_VIDEO * CLIP_FRAMES) * 1_000_000 // FPS
    for view, parts in views.items():
        for part, count in parts.items():
            for clip in range(count):
                name, start = f"{view}-{part}-{clip // _CLIPS_PER_VIDEO}.mp4", clip % _CLIPS_PER_VIDEO * CLIP_FRAMES
                videos.setdefault(name, Video(name, (len(videos) + 1) << 40, 0, "synthetic", times, b""))
                moment = f"{part}-{clip // _CLIPS_PER_VIDEO},{part}-{clip}"
                rows.append(f"{name},class {clip % CLASSES},{view},{part},{start},{start + CLIP_FRAMES},{moment}")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "clips.csv").write_text("\n".join(rows))
    import_csv(folder / "clips.csv", workspace)

    identity = Identity("synthetic", "", "", "", 224, "crop", [0.0] * 3, [1.0] * 3, 0, "float32", "uint8", patches, dim)
    layout = Layout.new(workspace.caches / identity.name, identity)
    layout = replace(layout, shard_rows=shard_rows or layout.shard_rows)
    create_cache(layout)
    register(layout.path, videos.values(), Sampling())
    random = torch.Generator().manual_seed(0)
    tokens = torch.randn(layout.shard_rows, patches, dim, generator=random)
    for previous, frame in itertools.pairwise(tokens):
        static = torch.rand(patches, generator=random) < _STATIC_SHARE
        frame[static] = previous[static] + 0.1 * frame[static]
    shard = {name: rows.numpy() for name, rows in to_stored(tokens[:, 0], tokens, "uint8").items()}
    writer = Writer(layout.path, plan_frames(load_manifest(workspace).table, videos, Sampling()).keys)
    while claim := writer.claim():
        claim.commit(claim.keys, {name: rows[: len(claim.keys)] for name, rows in shard.items()})
    return workspace


def cabin_like_video(path: Path, frames: int, width: int, height: int) -> None:
    """H.264 at x264's default structure and 8 Mbit/s: a still texture, a moving block and sensor noise.

    Two seconds are encoded, and their packets repeated for the rest.
    """
    random, segment = np.random.default_rng(0), path.with_suffix(".segment.mp4")
    scene = random.integers(40, 200, (height // 8, width // 8), np.uint8).repeat(8, 0).repeat(8, 1)
    with av.open(str(segment), "w") as container:
        stream = container.add_stream("libx264", FPS, width=width, height=height, bit_rate=8_000_000)
        stream.codec_context.options = {"preset": "veryfast"}
        for step in range(_SEGMENT_FRAMES):
            picture = scene + random.integers(0, 6, scene.shape, np.uint8)
            picture[height // 3 : 2 * height // 3] = np.roll(picture[height // 3 : 2 * height // 3], 5 * step, axis=1)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "gray")))
        container.mux(stream.encode())
    with av.open(str(path), "w") as container:
        for repeat in range(-(-frames // _SEGMENT_FRAMES)):
            with av.open(str(segment)) as source:
                copy = (
                    container.streams.video[0]
                    if repeat
                    else container.add_stream_from_template(source.streams.video[0])
                )
                for packet in source.demux(video=0):
                    if packet.pts is not None and packet.dts is not None and packet.time_base:
                        shift = int(Fraction(repeat * _SEGMENT_FRAMES, FPS) / packet.time_base)
                        packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, copy
                        container.mux(packet)


def random_dinov2(folder: Path, small: bool) -> None:
    """DINOv2-B's architecture and preprocessing. Random weights take the same time as trained ones."""
    import transformers

    shape = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1} if small else {}
    transformers.logging.disable_progress_bar()
    transformers.Dinov2Model(transformers.Dinov2Config(image_size=518, patch_size=14, **shape)).save_pretrained(folder)
    transformers.BitImageProcessor(
        size={"shortest_edge": 256},
        crop_size={"height": 224, "width": 224},
        image_mean=[0.485, 0.456, 0.406],
        image_std=[0.229, 0.224, 0.225],
    ).save_pretrained(folder)
