"""Every setting and its default, once, for the command line, the pipelines and Python."""

import contextlib
import json
import re
from typing import Annotated, Any, ClassVar, Final, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, ValidationError, model_validator

from tmask_cache.errors import UserError

Part = Literal["train", "val", "test"]
Fit = Literal["crop", "squash", "pad"]
PARTS: tuple[Part, ...] = ("train", "val", "test")

ALL_SPLITS: Final = "all"
MAX_FRAMES = 512
TEST_WINDOWS = 3
LEARNING_RATE = 1e-3
LEARNING_RATES = {"linear": 1e-2, "attn": 3e-4}
"""The probes that have another default. All were set on validation clips."""
SMALLEST_CROP = 0.7
BRIGHTNESS = 0.3
"""Of augmented clips: a crop's side as a share of the frame's, and how far the gain may be from 1."""
FEW_VALIDATION_CLIPS = 100
"""With fewer, the best validation score is mostly luck."""


def _several(value: Any) -> Any:
    return (value,) if isinstance(value, str) else value


def parse_split(typed: Any) -> Any:
    """One message for both forms, where pydantic would give one for each."""
    word = str(typed).strip().lower()
    if word != ALL_SPLITS and not re.fullmatch(r"[0-9]{1,18}(\.0)?", word):
        raise UserError(f"Setting split is {typed!r}. Give a number from 0, or {ALL_SPLITS}.")
    return word if word == ALL_SPLITS else int(word.removesuffix(".0"))


def _import_path(value: Any) -> Any:
    return f"{value.__module__}:{value.__qualname__}" if hasattr(value, "__qualname__") else value


def parse_options(typed: Any) -> Any:
    """`["k=4", "mode=max"]` as a dictionary. A value is a number, true, false, none or a list if it can be."""
    if isinstance(typed, dict):  # As a run's record will hold them: tuples as lists, and NumPy's numbers as Python's.
        plain = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in typed.items()}
        return {name: list(value) if isinstance(value, tuple) else value for name, value in plain.items()}
    if not isinstance(typed, str | list | tuple):
        return typed
    options = {}
    for entry in _several(typed):
        name, _, text = (part.strip() for part in str(entry).partition("="))
        if not name.isidentifier() or not text or name in options:
            raise UserError(f"The option {entry!r} is repeated or is not of the form NAME=VALUE, as in k=4.")
        options[name] = _option_value(text)
    return options


def _option_value(text: str) -> Any:
    for parse in (int, float, json.loads, lambda word: {"true": True, "false": False, "none": None}[word.lower()]):
        with contextlib.suppress(ValueError, KeyError):
            return parse(text)
    return text


Names = Annotated[tuple[str, ...], BeforeValidator(_several)]
Code = Annotated[str, BeforeValidator(_import_path)]
"""A built-in name, or `module:name`. In Python the class or function itself will do."""
Options = Annotated[dict[str, JsonValue], BeforeValidator(parse_options)]
Split = Annotated[int | Literal["all"], BeforeValidator(parse_split)]
Parts = Annotated[tuple[Part, ...], BeforeValidator(_several)]


class Settings(BaseModel):
    """Frozen, and unknown keys are refused."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)
    refused: ClassVar[tuple[str, ...]] = ()
    """Inherited settings that do not apply. Help leaves them out, and giving one is an error that says why."""

    def __init__(self, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise UserError("\n".join(self._explain(problem) for problem in error.errors())) from None

    @classmethod
    def _explain(cls, problem: Any) -> str:
        name = ".".join(map(str, problem["loc"]))
        if problem["type"] == "extra_forbidden":
            return f"There is no setting {name!r}. The settings are: {', '.join(cls.model_fields)}."
        if problem["type"] == "missing":
            return f"The setting {name!r} is required."
        return f"Setting {name} is {problem['input']!r}. {problem['msg']}."

    def given(self, kind: "type[Settings] | None" = None) -> dict[str, Any]:
        """The settings that were not left out; with `kind`, only those that it has."""
        names = (kind or type(self)).model_fields
        return {name: getattr(self, name) for name in names if name in self.model_fields_set}

    def changed(self, **values: Any) -> Self:
        return type(self)(**{**self.given(), **values})


class Sampling(Settings):
    """Which frames stand for a clip."""

    sampling: Literal["window", "spread"] = Field(
        default="window", description="window: consecutive frames of a fixed grid. spread: evenly over the clip."
    )
    frames: int = Field(default=16, ge=2, le=MAX_FRAMES, description="Frames per clip.")
    fps: float = Field(default=7.5, gt=0, le=1000, description="Rate of the window grid, in frames per second.")

    def canonical(self) -> "Sampling":
        """`spread` has no grid, so its rate does not tell two samplings apart."""
        rate = {"fps": self.fps} if self.sampling == "window" else {}
        return Sampling(sampling=self.sampling, frames=self.frames, **rate)

    def options(self) -> str:
        rate = f" --fps {self.fps}".removesuffix(".0") if self.sampling == "window" else ""
        return f"--sampling {self.sampling} --frames {self.frames}{rate}"


class Task(Settings):
    """Which labels and which division into parts."""

    task: str | None = Field(default=None, description="Label set; on Drive&Act midlevel unless given.")
    split: Split | None = Field(
        default=None, examples=["N", ALL_SPLITS], description="Split or fold number, or all; the first unless given."
    )


class CacheChoice(Settings):
    """Which of a workspace's caches is meant. With one cache, nothing needs saying."""

    cache: str | None = Field(default=None, description="A cache's name or path, where there are several.")
    backbone: str | None = Field(default=None, description="Choose the cache by its backbone.")
    layer: int | None = Field(default=None, ge=1, description="Choose the cache by its block. Default: the last.")


class DataSettings(Sampling, Task, CacheChoice):
    """The clips that stage two works on. Sampling settings that are left out come from the cache."""

    train_view: Names = Field(default=(), description="View to train on; repeatable, or all.")
    min_frames: int = Field(default=0, ge=0, description="Leave out, and count, clips with fewer source frames.")
    exclude_missing: bool = Field(default=False, description="Leave out, and count, clips that are not in the cache.")


class ThresholdSettings(DataSettings):
    """How tau is fitted."""

    videos: int = Field(default=20, ge=1, description="Number of training clips to fit on.")
    delta: float = Field(default=0.1, ge=0, description="tau = mode + delta.")
    seed: int = Field(default=0, ge=0, lt=2**32, description="Seed for the choice of clips.")


class ProbeSettings(DataSettings):
    """How one probe is trained."""

    probe: Code = Field(
        default="step",
        examples=["linear", "attn", "self-attn", "step", "tempo", "flow"],
        description="A built-in probe, or module:Class for your own.",
    )
    probe_option: Options = Field(default={}, description="An argument of your probe's class; repeatable.")
    mask: Code = Field(
        default="tmask",
        examples=["tmask", "none", "random", "topk"],
        description="The rule that removes tokens as keys, or module:function for your own.",
    )
    mask_option: Options = Field(default={}, description="An argument of the masking rule, as in k=4; repeatable.")
    tau: float | None = Field(default=None, ge=0, description="Use this threshold instead of a fitted one.")
    delta: float | None = Field(default=None, ge=0, description="Use the fitted mode plus this offset.")
    epochs: int = Field(default=60, ge=1, le=100_000, description="Passes over the training clips.")
    batch_size: int = Field(default=32, ge=1, description="Clips per update.")
    lr: float | None = Field(default=None, gt=0, description="Peak learning rate. Default: set per probe.")
    weight_decay: float = Field(default=0.05, ge=0, description="AdamW's decay of weight matrices.")
    seed: int = Field(default=0, ge=0, lt=2**32, description="Seed for weights, batches, windows and random masks.")
    shots: int | None = Field(
        default=None, ge=1, description="Train on this many clips of each class, drawn by the seed. Default: all."
    )
    train_queries: int | None = Field(
        default=None, ge=1, description="step and self-attn: train on this many sampled queries. Default: exact."
    )
    keep_epoch: Literal["auto", "best", "last"] = Field(
        default="auto",
        description=f"best: on validation clips. auto: the last, with under {FEW_VALIDATION_CLIPS} or with --shots.",
    )
    balance: bool = Field(default=False, description="Adjust the training logits by class frequency.")
    augment: int = Field(default=0, ge=0, le=100, description="Also train on this many cached variants of each clip.")
    flip: bool = Field(default=False, description="Use the variants that were extracted with --flip.")
    test_view: Names = Field(default=(), description="View to score on; repeatable. Default: all.")
    precision: Literal["auto", "float32", "bfloat16"] = Field(
        default="auto", description="Type of the probe's matrix products."
    )

    @model_validator(mode="after")
    def _one_threshold(self) -> Self:
        if self.tau is not None and self.delta is not None:
            raise UserError(f"Both tau ({self.tau}) and delta ({self.delta}) are set. Give one of them.")
        return self


class Compute(Settings):
    """Where work runs. Nothing here changes what is computed."""

    device: str = Field(default="auto", description="auto, cpu, mps, cuda or cuda:N.")
    memory_gb: float | None = Field(default=None, gt=0, description="Use at most this much RAM. Default: what is free.")
