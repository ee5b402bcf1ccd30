"""TransDARC's settings. A count of 0 turns its component off."""

from typing import Literal

from pydantic import Field

from tmask_cache.runs.identity import RunIdentity
from tmask_cache.settings import LEARNING_RATE, Settings

MAX_VARIANTS = 100
MAX_SAMPLES = 100_000


class CalibrationSettings(Settings):
    """How clip embeddings are calibrated, and how the head is trained on them."""

    rare_samples: int = Field(
        default=1000, ge=0, le=MAX_SAMPLES, description="Rare-to-common samples per rare class and branch. 0: off."
    )
    common_samples: int = Field(
        default=1000, ge=0, le=MAX_SAMPLES, description="Common-to-common samples per common class and branch. 0: off."
    )
    eta: int = Field(default=100, ge=1, description="A class with this many training clips is common.")
    neighbours: int = Field(default=2, ge=1, description="k: a sample moves along one of its k nearest common means.")
    augment: int | None = Field(
        default=None,
        ge=0,
        le=MAX_VARIANTS,
        description="Variants of each training clip in the augmented branch. 0: off. Default: all that there are.",
    )
    flip: bool = Field(default=False, description="Use the variants that were extracted with --flip.")
    head: Literal["attention", "plain"] = Field(default="attention", description="The channel gate, or one layer.")
    dropout: float = Field(default=0.5, ge=0, lt=1, description="Of the attention head.")
    mine_every: int = Field(default=30, ge=0, description="Epochs between extra passes over hard samples. 0: off.")
    hard_ratio: float = Field(default=1.2, gt=0, description="A hard sample's loss exceeds this times the mean loss.")
    epochs: int = Field(default=60, ge=1, le=100_000, description="Passes over the real and generated samples.")
    batch_size: int = Field(default=256, ge=1, description="Samples per update.")
    lr: float = Field(default=LEARNING_RATE, gt=0, description="Peak learning rate.")
    weight_decay: float = Field(default=0.05, ge=0, description="AdamW's decay of weight matrices.")
    precision: Literal["auto", "float32", "bfloat16"] = Field(
        default="auto", description="Type of the head's matrix products in training."
    )
    seed: int | None = Field(
        default=None, ge=0, lt=2**32, description="Seed for samples, weights and batches. Default: the run's, else 0."
    )

    def applied_to(self, base: RunIdentity) -> RunIdentity:
        seed = base.seed if self.seed is None else self.seed
        return base.changed(kind="calibrated", seed=seed, calibration=self.model_dump(exclude={"seed"}))

    @classmethod
    def of(cls, calibrated: RunIdentity) -> "CalibrationSettings":
        return cls(**calibrated.calibration, seed=calibrated.seed)
