"""The clips of an experiment: a manifest's task and split, joined with a cache. Nothing is left out unasked."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tmask_cache.cache.choice import NotExtracted, choose_cache, choose_sampling
from tmask_cache.data.clip_set import ClipSet, locate_clips
from tmask_cache.errors import UserError, some
from tmask_cache.manifest.clips import Manifest, distinct
from tmask_cache.manifest.fingerprint import view_digests
from tmask_cache.manifest.leaks import shared_frames
from tmask_cache.manifest.store import load_manifest
from tmask_cache.runs.predictions import LeftOut
from tmask_cache.settings import DataSettings
from tmask_cache.system.files import digest
from tmask_cache.system.progress import log
from tmask_cache.workspace import Workspace

HOME_VIEW = "nir_front_top"


@dataclass(frozen=True)
class PartClips:
    clips: ClipSet
    left_out: dict[str, LeftOut]
    """By view."""
    skipped_views: list[str]

    @property
    def total_left_out(self) -> LeftOut:
        return LeftOut(**sum((Counter(counts.model_dump()) for counts in self.left_out.values()), Counter()))

    @property
    def digest(self) -> str:
        left_out = {view: counts.model_dump() for view, counts in self.left_out.items()}
        return digest([self.clips.digest, self.clips.table.to_pydict(), left_out, self.skipped_views])


def training_views(manifest: Manifest, task: str, split: int, typed: Sequence[str]) -> list[str]:
    present = distinct(manifest.select(task, split, parts=["train"])["view"])
    if not typed:
        if HOME_VIEW in present or len(present) == 1:
            return [HOME_VIEW] if HOME_VIEW in present else present
        if present:
            raise UserError(f"Several views have training clips: {some(present, 20)}. Give --train-view NAME, or all.")
    named = manifest.view_names(typed)
    views = [view for view in present if view in named]
    if not views or (len(views) < len(named) and "all" not in typed):
        lacking = some(view for view in named if view not in present)
        raise UserError(f"There are no training clips for {lacking}. Views that have some: {some(present) or 'none'}.")
    return views


class Data:
    def __init__(self, workspace: Workspace, settings: DataSettings, manifest: Manifest | None = None) -> None:
        self.workspace = workspace
        self.manifest = manifest or load_manifest(workspace)
        self.task, self.split = self.manifest.resolve(settings.task, settings.split)
        self.train_views = training_views(self.manifest, self.task, self.split, settings.train_view)
        self.cache = choose_cache(workspace, settings)
        self.sampling = choose_sampling(self.cache.layout, settings)
        self.settings = DataSettings(
            **self.sampling.model_dump(),
            cache=self.cache.path.name,
            backbone=self.cache.identity.backbone,
            task=self.task,
            split=self.split,
            train_view=tuple(self.train_views),
            min_frames=settings.min_frames,
            exclude_missing=settings.exclude_missing,
        )
        self._parts: dict[tuple[str, tuple[str, ...]], PartClips] = {}

    @cached_property
    def train(self) -> PartClips:
        part = self._select("train", self.train_views, skip_views=False)
        if not len(part.clips):
            raise UserError(f"No training clip is left: {part.total_left_out.summary()}.")
        return part

    @cached_property
    def val(self) -> PartClips:
        part = self._select("val", self.train_views, skip_views=False)
        self._refuse_leaks(self.train.clips, part.clips)
        return part

    def scored(self, part: str, typed_views: Sequence[str] = ()) -> PartClips:
        """The clips of a part in the named views; by default in all views and the training views."""
        views = self.manifest.view_names(typed_views or ["all", *self.train_views])
        if (part, tuple(views)) not in self._parts:
            found = self._select(part, views, skip_views=True)
            if part == "test":
                self._refuse_leaks(self.train.clips, found.clips)
                self._refuse_leaks(self.val.clips, found.clips)
            self._parts[part, tuple(views)] = found
        return self._parts[part, tuple(views)]

    @cached_property
    def classes(self) -> list[str]:
        return sorted(set(self.train.clips.labels))

    @cached_property
    def threshold_digest(self) -> str:
        return digest([self.sampling.model_dump(), self.train.clips.digest])

    @cached_property
    def training_digest(self) -> str:
        return digest([self.threshold_digest, self.val.clips.digest])

    @cached_property
    def view_digests(self) -> dict[str, str]:
        return view_digests(self.manifest.select(self.task, self.split))

    def augmented(self, count: int, flip: bool) -> ClipSet:
        """The training clips, with the rows of their first `count` variants."""
        clips = self.train.clips.with_variants(self.cache, count, flip)
        if (clips.rows < 0).any():
            command = self._extract_command(self.train_views) + f" --augment {count}" + " --flip" * flip
            raise NotExtracted(f"The cache lacks {count} augmented variants of the training clips. Run `{command}`.")
        return clips

    def _select(self, part: str, views: Sequence[str], skip_views: bool) -> PartClips:
        table = self.manifest.select(self.task, self.split, views, [part])
        clips, faults = locate_clips(table, self.cache, self.sampling)
        self._refuse_replaced(clips)
        needed, held = clips.cached_frames(np.full(len(clips), part == "train"))
        outside = np.isin(np.arange(len(clips)), list(faults))
        too_short = (clips.ends - clips.starts < self.settings.min_frames) & ~outside
        usable = (held == needed) & ~outside & ~too_short

        left_out, skipped = {}, []
        for view in views:
            own = pc.equal(clips.table["view"], view).to_numpy()
            annotated = pc.sum(pc.equal(table["view"], view), min_count=0).as_py()
            missing = annotated - int((own & (usable | too_short)).sum())
            if missing:
                self.cache.index.refuse_damage(
                    f"Clips of {some(self._lacking(table, clips, usable, view), 3)} are absent"
                )
            if missing and skip_views and not held[own].any():
                skipped.append(view)
            elif missing and not self.settings.exclude_missing:
                causes = [cause for clip, cause in faults.items() if own[clip]]
                raise NotExtracted(
                    f"{missing:,} of {annotated:,} {part} clips of {view} are not in the cache {self.cache.path.name}"
                    f" (videos: {some(self._lacking(table, clips, usable | too_short, view), 3)}). "
                    + "".join(f"{cause}. " for cause in causes[:1])
                    + f"Run `{self._extract_command([view])}`, or leave them out with --exclude-missing."
                )
            elif annotated:
                left_out[view] = LeftOut(
                    missing=missing,
                    too_short=int((own & too_short).sum()),
                    zero_length=self.manifest.left_out_count(self.task, self.split, view, part),
                    trimmed=int((own & usable & clips.trimmed).sum()),
                )
                if summary := left_out[view].summary():
                    log.info(f"Of the {part} clips of {view}: {summary}.")
        if skipped:
            log.info(f"Skipping {', '.join(skipped)}: none of the {part} clips is extracted.")
        return PartClips(clips.take(np.flatnonzero(usable)), left_out, skipped)

    @staticmethod
    def _lacking(table: pa.Table, clips: ClipSet, served: np.ndarray, view: str) -> list[str]:
        """The videos of a view that have clips in `table` which are not served."""
        wanted, have = (
            Counter(t.filter(pc.equal(t["view"], view))["video"].to_pylist())
            for t in (table, clips.table.filter(served))
        )
        return list(wanted - have)

    def _extract_command(self, views: Sequence[str]) -> str:
        chosen = " ".join(f"--view {view}" for view in views)
        task = (
            f" --task {self.task} --split {self.split}"
            if (self.task, self.split) != self.manifest.resolve(None, None)
            else ""
        )
        return f"tmask-cache extract --cache {self.cache.path.name} {chosen}{task} {self.sampling.options()}"

    def _refuse_replaced(self, clips: ClipSet) -> None:
        """The videos need not be at hand. One that is, and has another size, is certainly not what was encoded."""
        for name in clips.table["video"].unique().to_pylist():
            path = self.manifest.path(name)
            if path.is_file() and path.stat().st_size != self.cache.videos[name].size:
                raise NotExtracted(f"{path} has been replaced since it was encoded. Run `tmask-cache extract` again.")

    @staticmethod
    def _refuse_leaks(first: ClipSet, second: ClipSet) -> None:
        """Import checks by name. Only here do copies of a video show, and spans given in different units."""
        videos, starts, ends = (
            np.concatenate([getattr(first, name), getattr(second, name)]) for name in ("videos", "starts", "ends")
        )
        in_first = np.arange(len(first) + len(second)) < len(first)
        if pair := shared_frames(videos, starts, ends, in_first, ~in_first):
            rows = (first.table.slice(pair[0], 1), second.table.slice(pair[1] - len(first), 1))
            a, b = (
                "the {part} clip {video} (frames {start_frame} to {end_frame})".format(**r.to_pylist()[0]) for r in rows
            )
            raise UserError(f"The same frames are in {a} and in {b}. Remove one from the manifest and import it again.")
