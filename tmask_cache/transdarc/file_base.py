"""A user's own embeddings as what TransDARC starts from."""

import hashlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from tmask_cache.data.clips import training_views
from tmask_cache.data.embedding_file import EmbeddingFile
from tmask_cache.data.matching import describe, match_rows
from tmask_cache.errors import UserError, some
from tmask_cache.manifest.clips import distinct, flags
from tmask_cache.manifest.fingerprint import view_digests
from tmask_cache.manifest.store import load_manifest
from tmask_cache.runs.metrics import label_numbers
from tmask_cache.runs.predictions import CLIP_COLUMNS, LeftOut, vector_column
from tmask_cache.runs.record import Run
from tmask_cache.settings import DataSettings
from tmask_cache.system.files import digest
from tmask_cache.system.progress import log
from tmask_cache.workspace import Workspace


class FileBase:
    """Labels and parts come from the manifest. A view is scored whole, or is absent from the file and skipped."""

    def __init__(self, file: EmbeddingFile, model: str, workspace: Workspace, chosen: DataSettings) -> None:
        manifest = load_manifest(workspace)
        task, split = manifest.resolve(chosen.task, chosen.split)
        train_views = training_views(manifest, task, split, chosen.train_view)
        self._file, self._clips = file, manifest.select(task, split)
        self._rows = match_rows(file, self._clips)
        train, val = (self._whole(part, train_views) for part in ("train", "val"))
        testing = flags(pc.equal(self._clips["part"], "test"))
        annotated, held = (distinct(self._clips["view"].filter(own)) for own in (testing, testing & (self._rows >= 0)))
        test = self._whole("test", held)
        self.skipped_views = [v for v in manifest.view_names(["all", *train_views]) if v in annotated and v not in held]
        if self.skipped_views:
            log.info(f"Skipping {', '.join(self.skipped_views)}: none of the test clips is in {file.path.name}.")
        if unused := len(file.videos) - len(np.unique(self._rows[np.concatenate([train, val, test])])):
            log.info(f"{unused:,} rows are not used: they are no test clips, nor clips of {', '.join(train_views)}.")

        def empty(views: list[str], part: str) -> LeftOut:
            return LeftOut(zero_length=sum(manifest.left_out_count(task, split, view, part) for view in views))

        labels = self._clips["label"].take(train).to_pylist()
        classes, digests = sorted(set(labels)), view_digests(self._clips)
        self.workspace, self.labels = workspace, label_numbers(labels, classes)
        self.name: str | None = None
        self.weights: dict[str, Tensor] = {}
        self.parameters, self.variants = 0, file.augmented.shape[1]
        self.left_out = {view: empty([view], "test") for view in held}
        self._train = train
        self.scored: pa.Table | None = self._table(np.concatenate([val, test])) if len(val) + len(test) else None
        self.digest = digest([self._digest(train), self._digest(val), _hash(file.augmented[self._rows[train]])])
        self.run = Run(
            settings={
                "probe": model,
                "mask": "none",
                "task": task,
                "split": split,
                "train_view": train_views,
                "seed": 0,
            },
            classes=classes,
            class_counts=np.bincount(self.labels).tolist(),
            manifest={view: digests[view] for view in (*train_views, *held)},
            training_data=self.digest,
            test_data=digest([self._digest(test), self.skipped_views]),
            left_out={part: empty(train_views, part) for part in ("train", "val")},
        )

    def training(self, variants: int, flip: bool) -> Tensor:
        """[1 + variants, clips, dim]."""
        augmented = self._finite(self._file.augmented[:, :variants], self._train, "augmented")
        return torch.from_numpy(np.concatenate([self._embeddings(self._train)[None], augmented.swapaxes(0, 1)]))

    def _whole(self, part: str, views: list[str]) -> np.ndarray:
        """The numbers of a part's clips in some views, all of which the file must have."""
        in_views = pc.is_in(self._clips["view"], pa.array(views, pa.string()))
        clips = np.flatnonzero(flags(pc.and_(pc.equal(self._clips["part"], part), in_views)))
        if len(missing := clips[self._rows[clips] < 0]):
            raise UserError(
                f"{len(missing):,} of {len(clips):,} {part} clips of {', '.join(views)} are not in {self._file.path}: "
                f"{self._named(missing)}. Write a row for each, with its video and frames as in the manifest "
                f"(the file's first video is {self._file.videos[0]!r})."
            )
        return clips

    def _named(self, clips: np.ndarray) -> str:
        return some(map(describe, self._clips.take(clips).to_pylist()), 3)

    def _finite(self, values: np.ndarray, clips: np.ndarray, dataset: str) -> np.ndarray:
        values = values[self._rows[clips]]
        if len(bad := clips[~np.isfinite(values).all(axis=tuple(range(1, values.ndim)))]):
            raise UserError(
                f"In {self._file.path}, {dataset} is not finite in float32 for {self._named(bad)}. Compute it again."
            )
        return values

    def _embeddings(self, clips: np.ndarray) -> np.ndarray:
        return self._finite(self._file.embeddings, clips, "embeddings")

    def _digest(self, clips: np.ndarray) -> str:
        return digest([_hash(self._embeddings(clips)), self._clips["label"].take(clips).to_pylist()])

    def _table(self, clips: np.ndarray) -> pa.Table:
        columns = {name: self._clips[name].take(clips) for name in CLIP_COLUMNS}
        if self._file.spans:
            starts, ends = np.array(self._file.spans, np.int64)[self._rows[clips]].T
            columns |= {"start_frame": pa.array(starts), "end_frame": pa.array(ends)}
        return pa.table(columns | {"embedding": vector_column(self._embeddings(clips))})


def _hash(values: np.ndarray) -> str:
    return hashlib.sha256(values.tobytes()).hexdigest()
