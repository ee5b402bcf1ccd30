"""The settings of `predict`, apart from its code so that `--help` need not import that."""

from pydantic import Field

from tmask_cache.settings import Settings


class PredictSettings(Settings):
    """How a new video is read and cut into windows."""

    window_seconds: float | None = Field(
        default=None, gt=0, description="Spread each window's frames over this long. Default: as in training."
    )
    stride: int | None = Field(
        default=None, ge=1, description="Sampled frames from one window to the next. Default: a quarter of a window."
    )
    whole: bool = Field(default=False, description="Treat the video as one clip, however long it is.")
    video_fps: float | None = Field(
        default=None, gt=0, le=100_000, description="Frames per second, of images or a stream that states no rate."
    )
    view: str | None = Field(
        default=None, description="For 16-bit frames: the view whose range applies, or new to measure one."
    )
    backbone: str | None = Field(default=None, description="The run's backbone, if it is now in another folder.")
    trust_code: bool = Field(default=False, description="Import the probe or mask that a model file names.")
