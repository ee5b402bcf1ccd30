"""The settings of `paper`. Those that `extract` and `train-probe` also have are theirs, defaults included."""

from copy import copy
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from tmask_cache.cache.regions import checked_regions
from tmask_cache.cache.settings import Encoding
from tmask_cache.errors import UserError
from tmask_cache.settings import ALL_SPLITS, Fit, Names, ProbeSettings, Sampling, Settings, Split, Task

BACKBONES = ("dinov2-base", "clip-vit-b16")
PIPELINES = ("probes", "tau", "delta", "masking")
QUICK = {"train_queries": 256, "epochs": 20}


def _as_in(kind: type[Settings], name: str) -> Any:
    return copy(kind.model_fields[name])


class StudySettings(Sampling, Task):
    """What the study extracts and trains."""

    backbone: Names = Field(default=(), description=f"Repeatable. Default: {' and '.join(BACKBONES)}.")
    layer: Annotated[tuple[int, ...], BeforeValidator(lambda given: (given,) if isinstance(given, int) else given)] = (
        Field(
            default=(),
            description="Run the study on this block of each backbone, from 1; repeatable. Default: the last.",
        )
    )
    pipeline: Names = Field(
        default=(),
        description=f"Run these on every backbone; repeatable. Default: {', '.join(PIPELINES)} on the first backbone, "
        f"and {PIPELINES[0]} on the others.",
    )
    quick: bool = Field(
        default=False,
        description=f"A first answer sooner: {QUICK['train_queries']} sampled queries and {QUICK['epochs']} epochs.",
    )
    baselines: bool = Field(default=False, description="Also train Table V's adapters and fine-tuned networks.")
    method: Names = Field(
        default=(), description="With --baselines: train only this method, or METHOD=BACKBONE; repeatable."
    )
    weights: Names = Field(
        default=(), description="With --baselines: METHOD=FILE to start from; repeatable. i3d needs one."
    )
    all_splits: bool = Field(default=False, description="The same as --split all.")
    image_size: int = _as_in(Encoding, "image_size")
    fit: Fit = _as_in(Encoding, "fit")
    region: Annotated[tuple[str, ...], BeforeValidator(checked_regions)] = _as_in(Encoding, "region")
    storage: Literal["uint8", "float16"] = _as_in(Encoding, "storage")
    train_view: Names = _as_in(ProbeSettings, "train_view")
    min_frames: int = _as_in(ProbeSettings, "min_frames")
    exclude_missing: bool = _as_in(ProbeSettings, "exclude_missing")
    epochs: int = _as_in(ProbeSettings, "epochs")
    batch_size: int = _as_in(ProbeSettings, "batch_size")
    train_queries: int | None = _as_in(ProbeSettings, "train_queries")
    balance: bool = _as_in(ProbeSettings, "balance")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.all_splits and self.split not in (None, ALL_SPLITS):
            raise UserError(f"Both --all-splits and --split {self.split} are given. Give one of them.")
        if (self.method or self.weights) and not self.baselines:
            raise UserError("--method and --weights go with --baselines.")
        return self

    @property
    def splits(self) -> Split | None:
        return ALL_SPLITS if self.all_splits else self.split
