"""A trained probe or network as what TransDARC starts from."""

import contextlib
import functools
import hashlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from tmask_cache.data.clips import CachedClips
from tmask_cache.data.pixel_batches import Augmentation
from tmask_cache.errors import DamagedFile, UserError
from tmask_cache.runs.record import WEIGHTS, Run, read_run
from tmask_cache.system.memory import Budget
from tmask_cache.system.tensors import load_tensors, save_tensors
from tmask_cache.train.cache_plan import CachePlan
from tmask_cache.train.loading import load_weights
from tmask_cache.train.scoring import apply_models
from tmask_cache.transdarc.settings import MAX_VARIANTS


def cached_variants(data: CachedClips, flip: bool) -> int:
    """How many variants the cache holds of every training clip."""
    count = MAX_VARIANTS
    # One clip first, which bounds the look-up for all of them.
    for clips in (data.train.clips.take(np.arange(1)), data.train.clips):
        count = int((clips.with_variants(data.cache, count, flip).rows[1:] >= 0).all(1).cumprod().sum())
    return count


@functools.lru_cache(maxsize=2**14)
def _weights_digest(folder: Path, *stamp: int) -> str:
    """Read again only when the file's stamp changes, since every calibration of a run asks many times."""
    with read_run(folder).reading(WEIGHTS) as path:
        return hashlib.sha256(path.read_bytes()).hexdigest()[:16]


class ProbeBase:
    """Its run has the validation and test embeddings, and keeps the training ones once they are computed."""

    def __init__(self, plan: CachePlan) -> None:
        self.plan, self.identity, self.workspace = plan, plan.identity, plan.data.workspace
        self.name = plan.folder.name
        self.labels = plan.data.labels(plan.data.train.clips)

    @property
    def run(self) -> Run:
        return read_run(self.plan.folder)

    @property
    def digest(self) -> str:
        try:
            stat = (self.plan.folder / WEIGHTS).stat()
        except OSError:
            return _weights_digest.__wrapped__(self.plan.folder)  # It names the remedy.
        return _weights_digest(self.plan.folder, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)

    def weights(self) -> dict[str, Tensor]:
        return {name: value for name, value in load_weights(self.run).items() if not name.startswith("classifier.")}

    def scored(self) -> pa.Table | None:
        """The validation and test clips, with an `embedding` column."""
        return self.run.predictions() if self.run.validation or self.run.test else None

    def variants(self, asked: int | None, flip: bool) -> int:
        if self.identity.network:  # Its variants are drawn as they are needed.
            idle = Augmentation.of(self.identity.network, flip).idle
            if idle and asked:
                raise UserError(
                    f"{self.name} was trained with --crop 1 and --brightness 0, so its variants would be plain "
                    "copies. Give --augment 0, or --flip."
                )
            return int(not idle) if asked is None else asked
        if asked:
            self.plan.data.augmented(asked, flip)
        return cached_variants(self.plan.data, flip) if asked is None else asked

    def training(self, variants: int, flip: bool, budget: Budget) -> Tensor:
        """[1 + variants, clips, dim]."""
        return torch.stack([self._embeddings(number, flip and number > 0, budget) for number in range(1 + variants)])

    def _embeddings(self, variant: int, flip: bool, budget: Budget) -> Tensor:
        """Kept embeddings that are damaged, or come from other weights, are computed again."""
        run, data, digest = self.run, self.plan.data, self.digest
        path = run.folder / f"train_embeddings.{variant}{'.flip' * flip}.safetensors"
        with contextlib.suppress(DamagedFile):
            kept, notes = load_tensors(path, "pt", "base")
            if notes == [digest]:
                return kept["embeddings"]
        clips = data.train.clips if self.identity.network else data.augmented(variant, flip)
        (outputs,) = apply_models(run, [self.plan.load(run, budget.device)], data, clips, budget, variant, flip)
        save_tensors(path, {"embeddings": outputs.embeddings}, base=digest)
        return torch.from_numpy(outputs.embeddings)
