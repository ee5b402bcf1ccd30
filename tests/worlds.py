"""A small synthetic dataset and a tiny backbone, on which the whole product runs in a moment."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import av
import numpy as np
import torch
from typer.testing import CliRunner

import tmask_cache as tc
from tmask_cache.cli.main import app

SIZE = 56
LABELS = ("left", "right", "blink")
PARTS = {"s0": "train", "s1": "train", "s2": "train", "s3": "val", "s4": "test", "s5": "test"}
CLIP_LENGTHS = (30, 30, 30, 24, 24, 10)
"""At 30 fps, with 4 frames a clip at 7.5 fps: five clips that hold several windows, and a short one."""


def tiny_backbone(folder, seed=0, registers=0, blocks=1):
    import transformers

    shape = {
        "hidden_size": 128,
        "num_hidden_layers": blocks,
        "num_attention_heads": 2,
        "mlp_ratio": 1,
        "image_size": SIZE,
    }
    config = (
        transformers.Dinov2WithRegistersConfig(**shape, patch_size=14, num_register_tokens=registers)
        if registers
        else transformers.Dinov2Config(**shape, patch_size=14)
    )
    torch.manual_seed(seed)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    return folder


def write_video(path, frames, fps=30):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", fps, options={"crf": "12", "preset": "ultrafast", "g": "20"})
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())


def clip_frames(label, length, background, random):
    """A square that moves left, moves right (the same frames in reverse) or blinks."""
    top, frames = int(random.integers(8, 30)), []
    for step in range(length):
        frame = (background + random.normal(0, 2, background.shape)).clip(0, 255).astype(np.uint8)
        left = 20 if label == "blink" else round((SIZE - 16) * step / (length - 1))
        frame[top : top + 16, left : left + 16] = (255, 255 * (step // 4 % 2), 0) if label == "blink" else 255
        frames.append(frame)
    return frames[::-1] if label == "left" else frames


@dataclass(frozen=True)
class World:
    """Six subjects on two views. `front` has all parts; `side` has test clips only. One video a subject and view."""

    root: Path
    backbone: str

    @property
    def data(self):
        return self.root / "data"

    @property
    def csv(self):
        return self.data / "clips.csv"

    @property
    def workspace(self):
        return self.root / "workspace"

    @property
    def cache(self):
        (path,) = self.workspace.glob("caches/[!.]*")
        return path

    def extract(self, compute=None, **settings):
        settings = {"backbone": self.backbone, "image_size": SIZE, "frames": 4, "precision": "float32", **settings}
        return tc.extract_tokens(tc.ExtractSettings(**settings), self.workspace, compute or tc.Compute(device="cpu"))

    def train(self, compute=None, **settings):
        settings = {"epochs": 3, "batch_size": 8, "precision": "float32", **settings}
        return tc.train_probe(tc.ProbeSettings(**settings), self.workspace, compute or tc.Compute(device="cpu"))

    def cli(self, *words):
        return CliRunner().invoke(app, [*map(str, words), "--workspace", str(self.workspace)], catch_exceptions=False)

    def json(self, *words):
        result = self.cli(*words, "--json")
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout)

    def edit_manifest(self, change):
        self.csv.write_text(change(self.csv.read_text()))
        tc.import_csv(self.csv, self.workspace)

    def copy(self, root):
        shutil.copytree(self.root, root)
        copy = World(root, self.backbone)
        tc.import_csv(copy.csv, copy.workspace, replace=True)
        return copy

    def without_caches(self):
        shutil.rmtree(self.workspace / "caches")
        return self


def make_world(root, backbone):
    world, random = World(root, backbone), np.random.default_rng(0)
    rows = ["video,label,view,subject,part,start_frame,end_frame,event"]
    for view in ("front", "side"):
        background = random.integers(20, 120, (SIZE // 8, SIZE // 8, 3)).repeat(8, 0).repeat(8, 1)
        for subject, part in PARTS.items():
            if view == "side" and part != "test":
                continue
            name, frames = f"{view}/{subject}.mp4", []
            for number, length in enumerate(CLIP_LENGTHS):
                label = LABELS[number % 3]
                rows.append(
                    f"{name},{label},{view},{subject},{part},{len(frames)},{len(frames) + length},{subject}-{number}"
                )
                frames += clip_frames(label, length, background, random)
            write_video(world.data / name, frames)
    world.csv.write_text("\n".join(rows) + "\n")
    tc.import_csv(world.csv, world.workspace)
    return world
