"""What a calibrated run keeps beside its record: where it came from, and a sample of what its head was trained on."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from tmask_cache.runs.record import Run
from tmask_cache.system.records import Record
from tmask_cache.system.tensors import load_tensors, save_tensors

CALIBRATION = "calibration.json"
EMBEDDING_SAMPLE = "embedding_sample.safetensors"
MOST_SAMPLED = 1500


class Calibration(Record):
    """These differ between seeds and splits, so they are not among the settings by which runs are grouped."""

    base_run: str | None
    """The base run's name. None for embeddings from a file."""
    base_seed: int
    base_digest: str
    """Of the base run's weights, or of the embeddings that were read from the file."""
    eta: int
    """The count from which a class was common. Below the setting where no class reached that."""
    common: list[str]
    rare: list[str]
    real_samples: int
    generated_samples: int


def read_calibration(run: Run) -> Calibration:
    with run.reading(CALIBRATION) as path:
        return Calibration.read(path)


class EmbeddingSample(NamedTuple):
    """Labels are places in the run's `classes`."""

    before: np.ndarray
    """[rows, dim]: training clips, as the base model embeds them."""
    before_labels: np.ndarray
    after: np.ndarray
    """[rows, dim]: what the head was trained on, real and generated."""
    after_labels: np.ndarray
    after_generated: np.ndarray


def write_embedding_sample(
    folder: Path, embeddings: np.ndarray, labels: np.ndarray, clips: int, real: int, seed: int
) -> None:
    """Of the head's samples, the first `clips` are the plain training clips and those from `real` on are generated."""
    random = np.random.default_rng(seed)
    before, after = (np.sort(random.permutation(count)[:MOST_SAMPLED]) for count in (clips, len(labels)))
    sample = EmbeddingSample(embeddings[before], labels[before], embeddings[after], labels[after], after >= real)
    save_tensors(folder / EMBEDDING_SAMPLE, sample._asdict())


def read_embedding_sample(run: Run) -> EmbeddingSample:
    with run.reading(EMBEDDING_SAMPLE) as path:
        return EmbeddingSample(**load_tensors(path, "np")[0])
