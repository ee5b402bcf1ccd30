"""A trained model as prediction needs it, from a run or from anywhere else."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import Field
from torch import Tensor

from tmask_cache.cache.identity import Identity
from tmask_cache.cache.regions import Region
from tmask_cache.data.selection import label_numbers
from tmask_cache.errors import UserError, some
from tmask_cache.finetune.loading import load_trained
from tmask_cache.predict.confidence import fit_temperature
from tmask_cache.runs.identity import Kind
from tmask_cache.runs.predictions import vectors
from tmask_cache.runs.record import Run
from tmask_cache.runs.scores import part_of
from tmask_cache.settings import DataSettings, Sampling
from tmask_cache.system.command_line import command_line
from tmask_cache.system.records import Value
from tmask_cache.train.loading import load_weights, require_model
from tmask_cache.train.model import Model
from tmask_cache.transdarc.head import stored_classifier
from tmask_cache.transdarc.record import read_calibration

NEW_VIEW = "new"
"""Stands for a camera of which a model knows nothing."""

_ABOUT_CLIPS = {*DataSettings.model_fields, "test_view"} - set(Sampling.model_fields)


class Card(Value):
    """All of a model but its weights, and nothing about people or clips. Fields mean what they do in `Run`."""

    name: str
    kind: Kind
    classes: list[str]
    settings: dict[str, Any]
    """The probe, the mask and the sampling, and how they were trained."""
    code: str | None
    cache_identity: dict[str, Any]
    tau: float | None
    token_rms: float | None
    clip_seconds: float | None
    clip_range: tuple[float, float] | None
    mask_seed: int
    temperature: float | None
    """What divides the logits for a calibrated confidence. None where there were no validation clips."""
    train_views: list[str] = []
    views: list[str] = []
    """All that it was trained or scored on."""
    typical_embedding: list[float] = []
    """The validation clips' mean, if there were any. A window that holds one whole action lies near it."""
    typical_motion: str = Field(default="", pattern="^([0-9a-f]{2})*$")

    @classmethod
    def of(cls, run: Run) -> Self:
        require_model(run)
        if run.awaits_scores:  # Its confidence and its search go by the validation clips' outputs.
            raise UserError(
                f"The run {run.name} is trained but not yet scored. Repeat the command that began it, or run "
                f"`{command_line('evaluate', run.folder)}`."
            )
        temperature, typical = None, list[float]()
        if run.validation:
            val = part_of(run.predictions(), "val")
            temperature = fit_temperature(vectors(val, "logits"), label_numbers(val["label"].to_pylist(), run.classes))
            typical = vectors(val, "embedding").mean(0).tolist() if "embedding" in val.column_names else []
        dropped = _ABOUT_CLIPS - {"backbone"} if run.identity.network else _ABOUT_CLIPS
        settings = {name: value for name, value in run.settings.items() if name not in dropped}
        shared: dict[str, Any] = run.model_dump(include=set(cls.model_fields)) | {"settings": settings}
        trained = [*run.identity.train_view, *run.identity.adapted_view]
        shared |= {"train_views": trained, "views": sorted({*trained, *run.manifest}), "typical_embedding": typical}
        return cls(**shared, name=run.name, mask_seed=_mask_seed(run), temperature=temperature)

    @property
    def backbone(self) -> Identity:
        return Identity(**self.cache_identity)

    @property
    def sampling(self) -> Sampling:
        return Sampling(**self.as_run().identity.given(Sampling))

    def region(self, view: str | None) -> Region | None:
        """What the model is to see of this camera's frames; by default, of the camera that it was trained on."""
        regions = self.backbone.encoding.regions
        known, usual = sorted({*self.views, *regions}), {regions.get(name) for name in self.train_views}
        if view in known:
            return regions.get(view)
        if not regions or view == NEW_VIEW:
            return None
        if view is None and len(usual) == 1:
            return usual.pop()
        cause = "its training views were cropped differently" if view is None else f"it knows no view {view!r}"
        raise UserError(
            f"What {self.name} sees of a frame depends on the camera, and {cause}. Give --view one of: "
            f"{some(known, 20)}; or --view {NEW_VIEW} for the whole frame."
        )

    def as_run(self) -> Run:
        """A record without files, for the code that builds a run's model."""
        shared = self.model_dump(include=set(Run.model_fields))
        return Run(**shared, folder=Path(self.name), class_counts=[], manifest={})


@dataclass(frozen=True, eq=False)
class Predictor:
    card: Card
    weights: dict[str, Tensor]

    @classmethod
    def of(cls, run: Run) -> Self:
        return cls(Card.of(run), load_weights(run))

    def model(self, device: torch.device) -> Model:
        return _build(self.card.as_run(), device, self.weights, self.card.mask_seed)


def load_model(run: Run, device: torch.device) -> Model:
    """Any run as a model that takes tokens, or pixels if the run has a `network`."""
    require_model(run)
    return _build(run, device, None, _mask_seed(run))


def _build(run: Run, device: torch.device, weights: dict[str, Tensor] | None, mask_seed: int) -> Model:
    classifier = (lambda stored: stored_classifier(run, stored)) if run.kind == "calibrated" else None
    return replace(load_trained(run, device, classifier, weights), seed=mask_seed)


def _mask_seed(run: Run) -> int:
    """A random mask belongs to the probe, whichever seed its head was calibrated with."""
    return read_calibration(run).base_seed if run.kind == "calibrated" else run.identity.seed
