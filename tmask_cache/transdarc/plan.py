"""One calibration of a base's embeddings, as a plan for the trainer."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch

from tmask_cache.data.selection import label_numbers
from tmask_cache.data.vectors import Vectors
from tmask_cache.errors import UserError, some
from tmask_cache.runs.predictions import vector_column, vectors
from tmask_cache.runs.record import RECORD, Run
from tmask_cache.runs.scores import Tested, part_of, record_scores
from tmask_cache.system.hardware import training_precision
from tmask_cache.system.memory import Budget
from tmask_cache.system.plugins import seeded
from tmask_cache.system.progress import log
from tmask_cache.train.learner import Learner, Recipe
from tmask_cache.train.loading import load_weights
from tmask_cache.train.memory import Pace
from tmask_cache.train.model import Model
from tmask_cache.train.plan import Plan
from tmask_cache.train.trainer import Lesson
from tmask_cache.transdarc.file_base import FileBase
from tmask_cache.transdarc.head import CalibratedClassifier, HeadProbe, stored_classifier
from tmask_cache.transdarc.mining import hard_samples
from tmask_cache.transdarc.probe_base import ProbeBase
from tmask_cache.transdarc.record import (
    CALIBRATION,
    EMBEDDING_SAMPLE,
    Calibration,
    read_calibration,
    write_embedding_sample,
)
from tmask_cache.transdarc.rule import Samples, common_threshold, sample_count, training_samples
from tmask_cache.transdarc.settings import CalibrationSettings


class CalibrationPlan(Plan):
    def __init__(self, start: ProbeBase | FileBase, asked: CalibrationSettings, device: torch.device) -> None:
        flip = asked.flip or start.identity.flip
        self.variants = start.variants(asked.augment, flip)
        precision = training_precision(asked.precision, device)
        self.settings = s = asked.changed(augment=self.variants, flip=flip and self.variants > 0, precision=precision)
        self._start, self.base, self.identity = start, start.plan, s.applied_to(start.identity)
        self.folder = self.batch_key = start.workspace.runs / self.identity.calibrated_name(start.name)
        keep_last = self.identity.keep_epoch == "last"
        self.recipe = Recipe(self.identity.seed, s.epochs, s.batch_size, s.lr, s.weight_decay, keep_last=keep_last)

    def trained(self) -> Run | None:
        """Only if it was trained on the base as that is now."""
        run = super().trained()
        ready = not self.base or ((base := self.base.finished()) and base.status == "done")
        return run if run and ready and read_calibration(run).base_digest == self._start.digest else None

    def tested(self) -> Tested:
        return self._start.tested if isinstance(self._start, FileBase) else self._start.plan.tested()

    def prepare(self, plans: Sequence[Self], budget: Budget) -> tuple[list[Model], Lesson]:
        s, seed, device, classes = self.settings, self.identity.seed, budget.device, self._start.run.classes
        samples = self._samples(budget)
        with seeded(seed, torch.device("cpu")):
            classifier = CalibratedClassifier(samples.embeddings.shape[1], len(classes), s.head, s.dropout)
        classifier.measure(samples.embeddings[: len(self._start.labels)])
        model = Model(HeadProbe(classifier), seed=seed, precision=s.precision)
        embeddings = samples.embeddings.to(device)

        def mined(epoch: int) -> np.ndarray:
            if not s.mine_every or (epoch + 1) % s.mine_every:
                return np.empty(0, np.int64)
            return hard_samples(model.logits(embeddings), samples.labels, s.hard_ratio).numpy()

        validation, labels = None, []
        if (scored := self._start.scored()) and (val := part_of(scored, "val")):
            validation, labels = (
                Vectors(torch.tensor(vectors(val, "embedding"), device=device)),
                val["label"].to_pylist(),
            )
        training = Vectors(embeddings), samples.labels.numpy(), Pace(s.batch_size)
        return [model], Lesson(*training, validation, label_numbers(labels, classes), mined)

    def _samples(self, budget: Budget) -> Samples:
        """The real and generated samples. Their description is written at once, so that they need not be kept."""
        start, s, seed = self._start, self.settings, self.identity.seed
        labels = torch.from_numpy(start.labels)
        counts = torch.bincount(labels)
        eta = common_threshold(counts, s.eta)
        common = counts >= eta
        common_names, rare_names = (np.array(start.run.classes, object)[c.numpy()].tolist() for c in (common, ~common))
        log.info(
            f"No class has {s.eta:,} training clips, so the more frequent half counts as common. " * (eta != s.eta)
            + f"Common classes, with at least {eta:,} clips: {len(common_names)}. Rare: {some(rare_names) or 'none'}."
        )
        training = start.training(self.variants, s.flip, budget)
        size = 4 * training.shape[2] * sample_count(len(labels), self.variants, common, s)
        if size > (free := min(budget.host, budget.on_device)):
            raise UserError(
                f"The calibrated samples take {size / 1e9:,.2f} GB, and {free / 1e9:,.2f} GB are free. "
                "Lower --rare-samples, --common-samples or --augment."
            )
        samples = training_samples(training, labels, common, s, seed)
        (self.folder / RECORD).unlink(missing_ok=True)  # Of a head that was trained on an earlier base.
        write_embedding_sample(
            self.folder, samples.embeddings.numpy(), samples.labels.numpy(), len(labels), samples.real, seed
        )
        Calibration(
            base_run=self.base.folder.name if self.base else None,
            base_seed=start.identity.seed,
            base_digest=start.digest,
            eta=eta,
            common=common_names,
            rare=rare_names,
            real_samples=samples.real,
            generated_samples=len(samples.labels) - samples.real,
        ).write(self.folder / CALIBRATION)
        return samples

    def record(self, learner: Learner) -> tuple[Run, dict[str, Any], list[str]]:
        head, base = learner.model.probe, self._start.weights()
        trained = [weight for name, weight in base.items() if ".running_" not in name]  # Not BatchNorm's statistics.
        parameters = (
            sum(weight.numel() for weight in (*trained, *head.parameters())) + self._start.run.frozen_parameters
        )
        run = self._start.run.model_copy(update={"parameters": parameters})
        return run, base | head.state_dict(), [CALIBRATION, EMBEDDING_SAMPLE]

    def score(self, runs: Mapping[Self, Run], budget: Budget) -> None:
        """The base has embedded the validation and test clips already, so only the head runs."""
        run, predictions = runs[self], self._start.scored()
        if predictions:
            model = Model(HeadProbe(stored_classifier(run, load_weights(run))).to(budget.device))
            logits = vector_column(model.logits(torch.tensor(vectors(predictions, "embedding"))).numpy())
            predictions = predictions.select([name for name in predictions.column_names if name != "logits"])
            predictions = predictions.add_column(predictions.column_names.index("embedding"), "logits", logits)
        record_scores(run, self.tested(), predictions, self._start.run.mask_frequency())
