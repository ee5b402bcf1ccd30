"""One synthetic driver's run: what is done when, and the video that a camera makes of it."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path

import av
import numpy as np

from tmask_cache.demo.camera import HEIGHT, WIDTH, PinholeCamera
from tmask_cache.demo.figure import Driver, Shape, perform
from tmask_cache.demo.painter import paint

FPS = 30
CHUNK_FRAMES = 90
# The figure moves 15 times a second, which halves the painting and is still twice the default sampling rate.
FRAMES_PER_POSE = 2

_BELT = ("fastening_seat_belt", "unfastening_seat_belt")
_SCRIPT = 3 * ("sitting_still",) + 2 * ("reading_newspaper", "drinking", *_BELT) + ("talking_on_phone",)
_FIRST_START = datetime(2020, 1, 1, 9)
_NOISE_PICTURES = 64


@dataclass(frozen=True)
class Event:
    activity: str
    poses: int
    shapes: list[Shape]

    @property
    def frames(self) -> int:
        return self.poses * FRAMES_PER_POSE


@dataclass(frozen=True)
class Recording:
    participant: int
    events: list[Event]

    @classmethod
    def staged(cls, participant: int, rng: np.random.Generator) -> "Recording":
        """Every activity at least once, in random order. One outlasts a chunk, which leaves a short clip."""
        driver = Driver.drawn(rng)
        activities = rng.permutation(_SCRIPT).tolist()
        frames = rng.integers(64, CHUNK_FRAMES + 1, len(activities))
        long = rng.choice([index for index, activity in enumerate(activities) if activity not in _BELT])
        frames[long] = CHUNK_FRAMES + rng.integers(28, 36)
        events = []
        for activity, poses in zip(activities, (frames // FRAMES_PER_POSE).tolist(), strict=True):
            seconds = np.arange(poses) * FRAMES_PER_POSE / FPS
            events.append(Event(activity, poses, perform(driver, activity, seconds, rng)))
        return cls(participant, events)

    @property
    def start(self) -> datetime:
        return _FIRST_START + timedelta(hours=self.participant)

    def file_id(self, camera: PinholeCamera) -> str:
        return f"vp{self.participant}/run1_{self.start:%Y-%m-%d-%H-%M-%S}.{camera.suffix}"

    def timestamps(self, lead_frames: int) -> str:
        """Seconds, a line per frame, on a clock that all cameras share."""
        frames = np.arange(-lead_frames, sum(event.frames for event in self.events))
        start = (self.start - datetime(1970, 1, 1)).total_seconds()
        return "".join(f"{start + frame / FPS:.6f}\n" for frame in frames)

    def film(self, camera: PinholeCamera, backdrop: np.ndarray, lead_frames: int) -> np.ndarray:
        """Noiseless frames (frames, rows, columns) from a camera that starts `lead_frames` before the first event."""
        pictures = np.concatenate([paint(event.shapes, event.poses, camera, backdrop) for event in self.events])
        repeats = np.full(len(pictures), FRAMES_PER_POSE)
        repeats[0] += lead_frames
        return pictures.repeat(repeats, axis=0)


def write_video(path: Path, frames: np.ndarray, noise_levels: float, rng: np.random.Generator) -> None:
    """Add sensor noise to grey frames and store them as H.264."""
    # Fresh normal numbers for every frame would cost more than encoding it, so frames are cut from one long strip.
    noise = rng.standard_normal(_NOISE_PICTURES * HEIGHT * WIDTH, dtype=np.float32) * np.float32(noise_levels)
    offsets = rng.integers(len(noise) - HEIGHT * WIDTH, size=len(frames))
    planes = np.full((HEIGHT * 3 // 2, WIDTH), 128, np.uint8)
    with av.open(str(path), "w") as container:
        # One thread, because x264's output depends on how many it has.
        options = {"preset": "ultrafast", "crf": "21", "g": str(FPS), "threads": "1"}
        stream = container.add_stream("libx264", rate=FPS, options=options, width=WIDTH, height=HEIGHT)
        for index, (frame, offset) in enumerate(zip(frames, offsets, strict=True)):
            noisy = frame + noise[offset : offset + frame.size].reshape(frame.shape)
            # Video luma runs from 16 to 235.
            planes[:HEIGHT] = noisy.clip(0, 255) * (219 / 255) + 16.5
            picture = av.VideoFrame.from_ndarray(planes, format="yuv420p")
            picture.pts = index
            container.mux(stream.encode(picture))
        container.mux(stream.encode())
