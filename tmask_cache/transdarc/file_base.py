"""A user's own embeddings as what TransDARC starts from."""

import hashlib

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from tmask_cache.data.embedding_file import EmbeddingFile
from tmask_cache.data.file_clips import FileClips
from tmask_cache.data.selection import CLIP_COLUMNS, LeftOut, Selection, label_numbers
from tmask_cache.errors import UserError
from tmask_cache.runs.choice import epoch_to_keep
from tmask_cache.runs.identity import RunIdentity
from tmask_cache.runs.predictions import vector_column
from tmask_cache.runs.record import Run
from tmask_cache.runs.scores import Tested
from tmask_cache.system.files import digest
from tmask_cache.system.memory import Budget
from tmask_cache.system.progress import log
from tmask_cache.workspace import Workspace


class FileBase:
    plan = None

    def __init__(self, file: EmbeddingFile, model: str, workspace: Workspace, selection: Selection) -> None:
        self._file, self._joined = file, FileClips(selection, file, selection.clips())
        joined, views = self._joined, selection.train_views
        (self._train, empty_train), (val, empty_val) = (joined.part(part, views) for part in ("train", "val"))
        test, left_out = joined.part("test", joined.test_views)
        self._scored = np.concatenate([val, test])
        if joined.skipped_views:
            log.info(f"Skipping {', '.join(joined.skipped_views)}: none of the test clips is in {file.path.name}.")
        if unused := joined.unused_rows(np.concatenate([self._train, self._scored])):
            log.info(f"{unused:,} rows are not used: they are no test clips, nor clips of {', '.join(views)}.")

        labels = joined.clips["label"].take(self._train).to_pylist()
        classes = sorted(set(labels))
        self.workspace, self.labels = workspace, label_numbers(labels, classes)
        augmented = _hash(file.augmented[joined.rows[self._train]])
        self.name = self.digest = digest([self._digest(self._train), self._digest(val), augmented])
        keep_epoch = epoch_to_keep(workspace, len(val), self.digest)
        self.identity = RunIdentity.of_other_model(model, selection).changed(keep_epoch=keep_epoch)
        test_digest = digest([self._digest(test), joined.skipped_views])
        self.tested = Tested(test_digest, selection.annotations(joined.test_views), left_out, joined.skipped_views)
        self.run = Run(
            settings=self.identity.recorded(),
            classes=classes,
            class_counts=np.bincount(self.labels).tolist(),
            manifest=selection.annotations(),
            training_data=self.digest,
            left_out={"train": sum(empty_train.values(), LeftOut()), "val": sum(empty_val.values(), LeftOut())},
        )

    def weights(self) -> dict[str, Tensor]:
        return {}

    def scored(self) -> pa.Table | None:
        """The validation and test clips, with an `embedding` column."""
        if not len(self._scored):
            return None
        columns = {name: self._joined.clips[name].take(self._scored) for name in CLIP_COLUMNS}
        if self._file.spans:
            starts, ends = np.array(self._file.spans, np.int64)[self._joined.rows[self._scored]].T
            columns |= {"start_frame": pa.array(starts), "end_frame": pa.array(ends)}
        return pa.table(columns | {"embedding": vector_column(self._embeddings(self._scored))})

    def variants(self, asked: int | None, flip: bool) -> int:
        held = self._file.augmented.shape[1]
        if (asked or 0) > held:
            raise UserError(
                f"--augment is {asked}, and {self._file.path} has {held} variants of each clip. "
                "Lower it, or write `augmented` [clips, variants, dim]."
            )
        return held if asked is None else asked

    def training(self, variants: int, flip: bool, budget: Budget) -> Tensor:
        """[1 + variants, clips, dim]."""
        augmented = self._finite(self._file.augmented[:, :variants], self._train, "augmented")
        return torch.from_numpy(np.concatenate([self._embeddings(self._train)[None], augmented.swapaxes(0, 1)]))

    def _finite(self, values: np.ndarray, clips: np.ndarray, dataset: str) -> np.ndarray:
        values = values[self._joined.rows[clips]]
        if len(bad := clips[~np.isfinite(values).all(axis=tuple(range(1, values.ndim)))]):
            raise UserError(
                f"In {self._file.path}, {dataset} is not finite in float32 for {self._joined.named(bad)}. "
                "Compute it again."
            )
        return values

    def _embeddings(self, clips: np.ndarray) -> np.ndarray:
        return self._finite(self._file.embeddings, clips, "embeddings")

    def _digest(self, clips: np.ndarray) -> str:
        return digest([_hash(self._embeddings(clips)), self._joined.clips["label"].take(clips).to_pylist()])


def _hash(values: np.ndarray) -> str:
    return hashlib.sha256(values.tobytes()).hexdigest()
