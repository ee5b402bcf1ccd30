"""The settings of `predict`, apart from its code so that `--help` need not import that."""

from pydantic import Field

from tmask_cache.settings import Settings


class PredictSettings(Settings):
    """How a new video is read and cut into windows."""

    window_seconds: float | None = Field(
        default=None, gt=0, description="Do not search: slide windows that last this long."
    )
    stride: int | None = Field(
        default=None, ge=1, description="Do not search: slide windows by this many sampled frames."
    )
    whole: bool = Field(default=False, description="Treat the video as one clip, however long it is.")
    min_confidence: float = Field(default=0, ge=0, le=1, description="Say unknown for a segment with less confidence.")
    min_seconds: float | None = Field(
        default=None, ge=0, description="The shortest segment. Default in a search: half of a short training clip."
    )
    video_fps: float | None = Field(
        default=None, gt=0, le=100_000, description="Frames per second, of images or a stream that states no rate."
    )
    view: str | None = Field(
        default=None, description="The view whose region and 16-bit range apply, or new for another camera."
    )
    backbone: str | None = Field(default=None, description="The run's backbone, if it is now in another folder.")
    trust_code: bool = Field(default=False, description="Import the probe or mask that a model file names.")

    @property
    def sliding(self) -> bool:
        return self.stride is not None or self.window_seconds is not None
