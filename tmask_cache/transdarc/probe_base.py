"""A trained probe as what TransDARC starts from."""

import contextlib
import hashlib
from functools import cached_property

import numpy as np
import pyarrow as pa
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tmask_cache.data.clips import Data
from tmask_cache.errors import UserError
from tmask_cache.runs.metrics import label_numbers
from tmask_cache.runs.record import PREDICTIONS, WEIGHTS, Run
from tmask_cache.system.memory import Budget
from tmask_cache.train.learner import save_tensors
from tmask_cache.train.scoring import apply_heads, load_head, score_runs
from tmask_cache.transdarc.settings import MAX_VARIANTS


def cached_variants(data: Data, flip: bool) -> int:
    """How many variants the cache holds of every training clip."""
    count = MAX_VARIANTS
    # One clip first, which bounds the look-up for all of them.
    for clips in (data.train.clips.take(np.arange(1)), data.train.clips):
        count = int((clips.with_variants(data.cache, count, flip).rows[1:] >= 0).all(1).cumprod().sum())
    return count


def weights_digest(run: Run) -> str:
    return hashlib.sha256((run.folder / WEIGHTS).read_bytes()).hexdigest()[:16]


class ProbeBase:
    """A trained probe. Its run has the validation and test embeddings, and keeps the training ones once computed."""

    def __init__(self, run: Run, data: Data, budget: Budget) -> None:
        self._data, self._room, self._head = data, budget, load_head(run, budget.device)
        test = data.scored("test", run.settings["test_view"])
        current = run.test_data == test.digest and run.manifest.items() <= data.view_digests.items()
        if not current or not (run.folder / PREDICTIONS).exists():
            (run,) = score_runs([run], [self._head], data, test, budget)
        if run.status == "diverged":
            raise UserError(f"The run {run.name} gives logits that are not finite. It is now marked as diverged.")
        self.run, self.workspace = run, data.workspace
        self.name: str | None = run.name
        self.digest = weights_digest(run)
        self.labels = label_numbers(data.train.clips.labels, run.classes)
        self.weights = {k: v for k, v in self._head.probe.state_dict().items() if not k.startswith("classifier.")}
        self.parameters = sum(p.numel() for name, p in self._head.probe.named_parameters() if name in self.weights)
        self.left_out, self.skipped_views = test.left_out, test.skipped_views

    @cached_property
    def scored(self) -> pa.Table | None:
        """The validation and test clips, with an `embedding` column."""
        return self.run.predictions() if self.run.validation or self.run.test else None

    def training(self, variants: int, flip: bool) -> Tensor:
        """[1 + variants, clips, dim]."""
        return torch.stack([self._embeddings(number, flip and number > 0) for number in range(1 + variants)])

    def _embeddings(self, variant: int, flip: bool) -> Tensor:
        path = self.run.folder / f"train_embeddings.{variant}{'.flip' * flip}.safetensors"
        with contextlib.suppress(FileNotFoundError, SafetensorError), safe_open(path, "pt") as file:
            embeddings = file.get_tensor("embeddings").clone()
            if file.metadata() == self._seal(embeddings):
                return embeddings
        clips = self._data.augmented(variant, flip)
        (outputs,) = apply_heads([self.run], [self._head], self._data, clips, self._room, variant)
        embeddings = torch.from_numpy(outputs.embeddings)
        save_tensors(path, {"embeddings": embeddings}, self._seal(embeddings))
        return embeddings

    def _seal(self, embeddings: Tensor) -> dict[str, str]:
        """Kept embeddings that are damaged, or come from other weights, are computed again."""
        return {"weights": self.digest, "sha256": hashlib.sha256(embeddings.numpy().tobytes()).hexdigest()}
