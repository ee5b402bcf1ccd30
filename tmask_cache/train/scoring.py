"""Scoring trained probes, and writing what they predicted into their runs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from tmask_cache.data.batches import Batches
from tmask_cache.data.clip_set import ClipSet
from tmask_cache.data.clips import Data, PartClips
from tmask_cache.errors import UserError
from tmask_cache.probes.base import Shape
from tmask_cache.probes.catalogue import build_probe
from tmask_cache.runs.metrics import label_numbers, score
from tmask_cache.runs.predictions import Results, summarise
from tmask_cache.runs.record import WEIGHTS, Run, now
from tmask_cache.system.hardware import DTYPES
from tmask_cache.system.memory import Budget
from tmask_cache.system.progress import progress
from tmask_cache.train.heads import Head, needs_of
from tmask_cache.train.inference import Outputs, infer
from tmask_cache.train.learner import cross_entropy
from tmask_cache.train.memory import clips_at_once
from tmask_cache.transdarc.head import CalibratedClassifier
from tmask_cache.transdarc.record import probe_seed
from tmask_cache.transdarc.settings import PREFIX


def run_shape(run: Run) -> Shape:
    assert run.cache_identity and run.token_rms
    patches, dim = run.cache_identity["patches"], run.cache_identity["dim"]
    return Shape(run.settings["frames"], patches, dim, len(run.classes), run.token_rms)


@contextmanager
def _weights(run: Run) -> Iterator[dict[str, torch.Tensor]]:
    try:
        yield load_file(run.folder / WEIGHTS)
    except (OSError, SafetensorError, RuntimeError, KeyError) as error:
        raise UserError(f"{run.folder / WEIGHTS} cannot be loaded: {error}. Remove the run and train again.") from error


def load_classifier(run: Run) -> CalibratedClassifier:
    """A calibrated run's head, which takes clip embeddings."""
    with _weights(run) as weights:
        own = {k.removeprefix("classifier."): v for k, v in weights.items() if k.startswith("classifier.")}
        # The initial weights must not use up the caller's random numbers.
        with torch.random.fork_rng(devices=[]):
            classifier = CalibratedClassifier(len(own["centre"]), len(run.classes), run.settings[PREFIX + "head"])
        classifier.load_state_dict(own)
    return classifier.eval()


def load_head(run: Run, device: torch.device) -> Head:
    """A run's trained probe, with TransDARC's head as its classifier if calibrated. The folder is all that it needs."""
    if run.status == "diverged":
        raise UserError(f"The run {run.name} diverged, so it has no probe to use. Train again with a lower --lr.")
    if run.cache_identity is None:
        raise UserError(
            f"The run {run.name} was made from another model's outputs, so it has no probe that reads videos. "
            "Give a run of `tmask-cache train-probe`, or one that was calibrated from such a run."
        )
    calibrated = run.kind == "calibrated"
    probe = build_probe(run.settings["base_probe" if calibrated else "probe"], run_shape(run))
    if calibrated:
        probe.classifier = load_classifier(run)
    with _weights(run) as weights:
        probe.load_state_dict(weights)
    return Head(probe.to(device), run.settings["mask"], run.tau)


def apply_heads(
    runs: Sequence[Run], heads: Sequence[Head], data: Data, clips: ClipSet, budget: Budget, variant: int = 0
) -> list[Outputs]:
    """Outputs for at least one clip, of runs that share their batches."""
    settings = runs[0].settings
    batches = Batches(data.cache, clips, needs_of(heads), DTYPES[settings["precision"]], budget.device)
    at_once = clips_at_once(run_shape(runs[0]), settings["batch_size"], budget)
    with progress("Scoring", len(clips), "clips") as advance:
        outputs = infer(heads, batches, probe_seed(runs[0]), at_once, variant=variant, advance=advance)
    return [_per_clip(head, own) for head, own in zip(heads, outputs, strict=True)]


def _per_clip(head: Head, outputs: Outputs) -> Outputs:
    """TransDARC's head is not linear: it classifies the windows' mean embedding, as in its training."""
    if not isinstance(head.probe.classifier, CalibratedClassifier):
        return outputs
    return replace(outputs, logits=head.probe.classifier.logits(torch.from_numpy(outputs.embeddings)).numpy())


def results_of(run: Run, part: PartClips, predictions: pa.Table) -> Results:
    return summarise(predictions, run.classes, run.settings["train_view"], part.left_out, part.skipped_views)


def record_scores(run: Run, data: Data, test: PartClips, on_val: Outputs | None, on_test: Outputs | None) -> Run:
    """Save a run with its validation and test results."""
    update: dict[str, object] = {"test_data": test.digest, "finished": now(), "test": None}
    views = [*data.train_views, *test.left_out]
    update["manifest"] = {view: data.view_digests[view] for view in views}
    tables, frequency = [], None
    if not all(np.isfinite(outputs.logits).all() for outputs in (on_val, on_test) if outputs):
        update |= {"status": "diverged", "validation": None, "validation_loss": None}
        on_val = on_test = None
    if on_val:
        labels = label_numbers(data.val.clips.labels, run.classes)
        update |= {"validation": score(on_val.logits, labels), "validation_loss": cross_entropy(on_val.logits, labels)}
        tables.append(on_val.table(data.val.clips))
    if on_test:
        tables.append(on_test.table(test.clips))
        update["test"] = results = results_of(run, test, tables[-1])
        if run.tau is not None:
            own = (pc.equal(test.clips.table["view"], view).to_numpy() for view in results.views)
            frequency = np.stack([on_test.masked[clips].mean(0) for clips in own])
    run = run.model_copy(update=update)
    run.save(pa.concat_tables(tables) if tables else None, frequency)
    return run


def score_runs(runs: Sequence[Run], heads: Sequence[Head], data: Data, test: PartClips, budget: Budget) -> list[Run]:
    on_val, on_test = (
        apply_heads(runs, heads, data, clips, budget) if len(clips) else [None] * len(runs)
        for clips in (data.val.clips, test.clips)
    )
    return [record_scores(run, data, test, *outputs) for run, *outputs in zip(runs, on_val, on_test, strict=True)]
