"""Trained probes on a cache's clips, as the tables of predictions that `runs.scores` takes."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tmask_cache.data.batches import clip_source
from tmask_cache.data.clip_set import ClipSet
from tmask_cache.data.clips import CachedClips, PartClips
from tmask_cache.data.pixel_batches import Augmentation, PixelBatches
from tmask_cache.data.selection import CLIP_COLUMNS
from tmask_cache.data.windows import Source
from tmask_cache.errors import DamagedFile
from tmask_cache.runs.predictions import vector_column, vectors
from tmask_cache.runs.record import PREDICTIONS, WEIGHTS, Run
from tmask_cache.runs.scores import Tested, part_of, record_scores
from tmask_cache.system.hardware import DTYPES
from tmask_cache.system.memory import Budget
from tmask_cache.system.progress import progress
from tmask_cache.train.inference import Outputs, infer
from tmask_cache.train.loading import code_of, run_shape
from tmask_cache.train.memory import plan_pace
from tmask_cache.train.model import Model, group_models, needs_of

# Between devices and precisions, a run's logits differ by far less than this share of their size.
_MOST_DRIFT = 0.1
_POOLED_AT_ONCE = 1024


class Trained(NamedTuple):
    run: Run
    model: Model
    data: CachedClips


def tested_on(data: CachedClips, clips: PartClips) -> Tested:
    return Tested(clips.digest, data.annotations(list(clips.left_out)), clips.left_out, clips.skipped_views)


def apply_models(
    run: Run,
    models: Sequence[Model],
    data: CachedClips,
    clips: ClipSet,
    budget: Budget,
    variant: int = 0,
    flip: bool = False,
) -> list[Outputs]:
    """Outputs for at least one clip, of models that share their batches with `run`.

    A variant of pixels is drawn now, as in training, and may be mirrored if `flip`. One of tokens is in `clips`.
    """
    needs, s = needs_of(models), run.identity
    source: Source = (
        PixelBatches(data.cache, clips, Augmentation.of(s.network, flip), budget.device, None, s.test_windows)
        if data.cache.identity.is_pixels
        else clip_source(data.cache, clips, needs, DTYPES[models[0].precision], budget.device)
    )
    at_once = s.batch_size if needs.patches else _POOLED_AT_ONCE
    pace = plan_pace(models, run_shape(run), at_once, replace(budget))
    with progress("Scoring", len(clips), "clips") as advance:
        outputs = infer(group_models(models), source, pace, variant=variant, advance=advance)
    return [outputs[model] for model in models]


def predictions_table(clips: ClipSet, outputs: Outputs) -> pa.Table:
    added = {
        "short": pa.array(clips.pools.short),
        "masked_share": pa.array(outputs.masked.mean(1)),
        "logits": vector_column(outputs.logits),
        "embedding": vector_column(outputs.embeddings),
    }
    return pa.table({name: clips.table[name] for name in CLIP_COLUMNS} | added)


def score_runs(trained: Sequence[Trained], test: PartClips, budget: Budget) -> list[Run]:
    """Score and save runs of one cache. The test clips are read once, and so is each set of validation clips."""
    shape, clips = run_shape(trained[0].run), sum(len(data.val.clips) + len(test.clips) for *_, data in trained)
    width = max(getattr(model.probe.classifier, "in_features", shape.dim) for _, model, _ in trained) + shape.patches
    # Each run holds float32 rows for a clip's three windows, and their mean.
    if (half := len(trained) // 2) and 4 * 4 * width * clips > budget.host // 2:
        return score_runs(trained[:half], test, budget) + score_runs(trained[half:], test, budget)
    found: dict[Model, list[tuple[ClipSet, Outputs]]] = defaultdict(list)

    def apply(some: Sequence[Trained], clips: ClipSet) -> None:
        models = [one.model for one in some]
        for model, outputs in zip(models, apply_models(some[0].run, models, some[0].data, clips, budget), strict=True):
            found[model].append((clips, outputs))

    for data in dict.fromkeys(one.data.whole for one in trained):
        if len(data.val.clips):
            apply([one for one in trained if one.data.whole is data], data.val.clips)
    in_view = {}
    if len(test.clips):
        apply(trained, test.clips)
        in_view = {view: pc.equal(test.clips.table["view"], view).to_numpy() for view in test.left_out}
    scored = []
    for run, model, data in trained:
        parts = found.pop(model, [])
        predictions = pa.concat_tables(predictions_table(*part) for part in parts) if parts else None
        masked = None
        if model.mask and in_view:
            masked = {view: parts[-1][1].masked[rows].mean(0) for view, rows in in_view.items() if rows.any()}
        if predictions and (WEIGHTS not in run.checksums or run.code != code_of(run.identity)):
            _refuse_drift(run, predictions, test)
        scored.append(record_scores(run, tested_on(data, test), predictions, masked))
    return scored


def _refuse_drift(run: Run, predictions: pa.Table, test: PartClips) -> None:
    """Where no checksum vouches for the weights and the code, the run must still give the logits that it gave."""
    part = "val" if run.validation else "test" if run.test and run.test_data == test.digest else None
    if part is None or run.damage([PREDICTIONS]):
        return
    before, now = (vectors(part_of(table, part), "logits") for table in (run.predictions(), predictions))
    if not np.linalg.norm(now - before) <= _MOST_DRIFT * np.linalg.norm(before):
        raise DamagedFile(
            f"The run {run.name} no longer gives the logits that it recorded, so its scores are left as they are. "
            f"Either {run.folder / WEIGHTS} is damaged, or the code of its probe or mask has changed. Remove the run "
            "and train again."
        )
