"""A run's test clips as frames, with the logits that it scored them with."""

import av
import numpy as np

from tmask_cache.runs.predictions import vectors


def scored_clips(world, run, frames=4):
    """For `spread` sampling: uint8 [clips, frames, height, width, 3], and [clips, classes]."""
    table, clips = run.predictions()[-6:], []
    for row in table.select(["video", "start_frame", "end_frame"]).to_pylist():
        with av.open(world.data / row["video"]) as container:
            video = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
        clips.append(video[np.rint(np.linspace(row["start_frame"], row["end_frame"] - 1, frames)).astype(int)])
    return np.stack(clips), vectors(table, "logits")
