"""One calibration of a base's embeddings: named, trained, scored and saved as a run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from filelock import FileLock

from tmask_cache.errors import UserError, some
from tmask_cache.runs.metrics import label_numbers, score
from tmask_cache.runs.predictions import summarise, vector_column, vectors
from tmask_cache.runs.record import (
    PREDICTIONS,
    RECORD,
    WEIGHTS,
    Run,
    now,
    read_run,
    versions,
    write_curve,
)
from tmask_cache.system.files import clear_partials, digest
from tmask_cache.system.memory import Budget
from tmask_cache.system.progress import log
from tmask_cache.train.learner import cross_entropy, save_tensors
from tmask_cache.train.planning import NOT_IDENTITY, folder_word
from tmask_cache.train.scoring import load_classifier
from tmask_cache.transdarc.file_base import FileBase
from tmask_cache.transdarc.head_training import train_head
from tmask_cache.transdarc.probe_base import ProbeBase
from tmask_cache.transdarc.record import CALIBRATION, Calibration, read_calibration, write_embedding_sample
from tmask_cache.transdarc.rule import common_threshold, sample_count, training_samples
from tmask_cache.transdarc.settings import METHOD, CalibrationSettings
from tmask_cache.workspace import Workspace

Base = ProbeBase | FileBase


def calibrated_folder(workspace: Workspace, name: str, base: Mapping[str, Any], settings: CalibrationSettings) -> Path:
    """`name` stands for the base's identity: a run's name, or a digest of a file's embeddings."""
    identity = digest(
        [name, {k: v for k, v in settings.recorded(base).items() if k != "layer"} | dict.fromkeys(NOT_IDENTITY)]
    )
    return workspace.runs / f"{METHOD}-{folder_word(base['probe'])}-{identity[:12]}"


def scored_like(run: Run, base: Run) -> bool:
    """Whether a calibrated run needs no scoring, given its base's record as it is now."""
    whole = not (run.test or run.validation) or (run.folder / PREDICTIONS).exists()
    return run.status == "diverged" or ((run.test_data, run.manifest) == (base.test_data, base.manifest) and whole)


def trained(folder: Path, base_digest: str) -> Run | None:
    """The run in `folder`, if it was trained on the base as that is now."""
    if not (folder / RECORD).exists() or not (folder / CALIBRATION).exists():
        return None
    run = read_run(folder)
    return run if read_calibration(run).base_digest == base_digest else None


def calibrate_base(base: Base, settings: CalibrationSettings, budget: Budget) -> Run:
    """The settings are resolved. Of several processes that ask for the same run, one trains it and the rest wait."""
    folder = calibrated_folder(base.workspace, base.name or base.digest, base.run.settings, settings)
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        clear_partials(folder)
        run = trained(folder, base.digest)
        if run and scored_like(run, base.run):
            log.info(f"{folder.name} has these settings and is finished. Reusing it.")
            return run
        return _score(run or _train(base, settings, folder, budget), base, budget.device)


def _part(scored: pa.Table, part: str) -> pa.Table:
    return scored.filter(pc.equal(scored["part"], part))


def _train(base: Base, settings: CalibrationSettings, folder: Path, budget: Budget) -> Run:
    """Leaves all files of the run but its record and predictions."""
    assert settings.seed is not None and settings.augment is not None
    classes, labels = base.run.classes, torch.from_numpy(base.labels)
    counts = torch.bincount(labels)
    eta = common_threshold(counts, settings.eta)
    common = counts >= eta
    names = [[name for name, own in zip(classes, common, strict=True) if own == wanted] for wanted in (True, False)]
    log.info(
        f"No class has {settings.eta:,} training clips, so the more frequent half counts as common. "
        * (eta != settings.eta)
        + f"Common classes, with at least {eta:,} clips: {len(names[0])}. Rare: {some(names[1]) or 'none'}."
    )
    training = base.training(settings.augment, settings.flip)
    size = 4 * training.shape[2] * sample_count(len(labels), settings.augment, common, settings)
    if size > (free := min(budget.host, budget.on_device)):
        raise UserError(
            f"The calibrated samples take {size / 1e9:,.2f} GB, and {free / 1e9:,.2f} GB are free. "
            "Lower --rare-samples, --common-samples or --augment."
        )
    samples = training_samples(training, labels, common, settings, settings.seed)
    validation, validation_labels = torch.empty(0), np.empty(0, np.int64)
    if base.scored is not None and len(own := _part(base.scored, "val")):
        validation = torch.tensor(vectors(own, "embedding"))
        validation_labels = label_numbers(own["label"].to_pylist(), classes)
    else:
        log.info("There are no validation clips, so the last epoch is kept.")
    learner = train_head(samples, len(labels), validation, validation_labels, settings, budget.device)

    (folder / RECORD).unlink(missing_ok=True)
    write_curve(folder, learner.curve)
    if not learner.diverged:
        save_tensors(folder / WEIGHTS, base.weights | learner.best)
    write_embedding_sample(
        folder, samples.embeddings.numpy(), samples.labels.numpy(), len(labels), samples.real, settings.seed
    )
    Calibration(
        base_run=base.name,
        base_seed=base.run.settings["seed"],
        base_digest=base.digest,
        eta=eta,
        common=names[0],
        rare=names[1],
        real_samples=samples.real,
        generated_samples=len(samples.labels) - samples.real,
    ).write(folder / CALIBRATION)
    update = {
        "folder": folder,
        "kind": "calibrated",
        "status": "diverged" if learner.diverged else "done",
        "settings": settings.recorded(base.run.settings),
        "parameters": base.parameters + sum(parameter.numel() for parameter in learner.head.probe.parameters()),
        "best_epoch": None if learner.diverged else learner.best_epoch,
        "train_clips_per_second": None,
        "device": torch.cuda.get_device_name(budget.device) if budget.device.type == "cuda" else budget.device.type,
        "versions": versions(),
    }
    return base.run.model_copy(update=update)


def _score(run: Run, base: Base, device: torch.device) -> Run:
    """The base has embedded the validation and test clips already, so only the head runs."""
    update: dict[str, Any] = {"test_data": base.run.test_data, "manifest": base.run.manifest, "finished": now()}
    update |= {"validation": None, "validation_loss": None, "test": None}
    predictions = None
    if run.status == "done" and base.scored is not None:
        logits = load_classifier(run).to(device).logits(torch.tensor(vectors(base.scored, "embedding"))).numpy()
        if np.isfinite(logits).all():
            kept = base.scored.drop_columns([name for name in base.scored.column_names if name == "logits"])
            predictions = kept.add_column(kept.column_names.index("embedding"), "logits", vector_column(logits))
        else:
            update["status"] = "diverged"
    if predictions and (val := _part(predictions, "val")):
        outcome = vectors(val, "logits"), label_numbers(val["label"].to_pylist(), run.classes)
        update |= {"validation": score(*outcome), "validation_loss": cross_entropy(*outcome)}
    if predictions and (test := _part(predictions, "test")):
        update["test"] = summarise(test, run.classes, run.settings["train_view"], base.left_out, base.skipped_views)
    masks = list(base.run.mask_frequency().values()) if predictions else []
    run = run.model_copy(update=update)
    run.save(predictions, np.stack(masks) if masks else None)
    return run
