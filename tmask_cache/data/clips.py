"""A selection of clips joined with a cache. Nothing is left out unasked."""

import copy
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tmask_cache.cache.choice import NotExtracted, choose_cache, choose_sampling
from tmask_cache.data.clip_set import ClipSet, locate_clips
from tmask_cache.data.rates import rate_fault
from tmask_cache.data.replaced import SourceCheck
from tmask_cache.data.selection import LeftOut, Selection, label_numbers
from tmask_cache.errors import UserError, some
from tmask_cache.manifest.clips import Manifest, distinct
from tmask_cache.manifest.leaks import shared_frames
from tmask_cache.manifest.store import load_manifest
from tmask_cache.settings import DataSettings
from tmask_cache.system.command_line import command_line
from tmask_cache.system.files import digest
from tmask_cache.system.progress import log
from tmask_cache.workspace import Workspace


class Replaced(NotExtracted):
    """A video is no longer the one whose tokens the cache holds. The arguments are the cause and the command."""

    def __str__(self) -> str:
        return self.with_command(self.args[1])

    def with_command(self, command: str) -> str:
        return f"{self.args[0]} {command}."


@dataclass(frozen=True)
class PartClips:
    clips: ClipSet
    left_out: dict[str, LeftOut]
    """By view."""
    skipped_views: list[str]

    @property
    def total_left_out(self) -> LeftOut:
        return sum(self.left_out.values(), LeftOut())

    @cached_property
    def digest(self) -> str:
        left_out = {view: counts.model_dump() for view, counts in self.left_out.items()}
        return digest([self.clips.digest, self.clips.table.to_pydict(), left_out, self.skipped_views])


class CachedClips(Selection):
    def __init__(
        self,
        workspace: Workspace,
        settings: DataSettings,
        manifest: Manifest | None = None,
        quiet: bool = False,
        others: Iterable["CachedClips"] = (),
    ) -> None:
        """`others` are of the same manifest. Their open cache, and the clips that they score, are shared."""
        super().__init__(manifest or load_manifest(workspace), settings.task, settings.split, settings.train_view)
        self.workspace, self._quiet, self._note = workspace, quiet, log.debug if quiet else log.info
        self.cache = choose_cache(workspace, settings)
        others = [other for other in others if other.cache.path == self.cache.path]
        self.cache = others[0].cache if others else self.cache
        self.sampling = choose_sampling(self.cache.layout, settings)
        self.settings = DataSettings(
            **self.sampling.model_dump(),
            cache=self.cache.path.name,
            backbone=self.cache.identity.backbone,
            layer=self.cache.identity.block,
            task=self.task,
            split=self.split,
            train_view=tuple(self.train_views),
            min_frames=settings.min_frames,
            exclude_missing=settings.exclude_missing,
        )
        self._parts: dict[tuple[str, tuple[str, ...]], PartClips] = {}
        self._whole: CachedClips | None = None
        self._located: dict[tuple[str, tuple[str, ...]], PartClips] = {}
        for other in others:
            if other.settings.changed(train_view=self.settings.train_view) == self.settings:
                self._located, self._view_digests = other._located, other._view_digests
                break

    @property
    def whole(self) -> "CachedClips":
        """With every training clip, where these are only a few of each class."""
        return self._whole or self

    def few(self, shots: int | None, seed: int) -> "CachedClips":
        """The same with `shots` training clips of each class.

        The digests and the checks for leaks stay those of all training clips. So the draws of all seeds share one
        threshold, and are current or outdated together.
        """
        if shots is None:
            return self
        whole, few = self.whole, copy.copy(self.whole)
        few._whole, few.val = whole, whole.val
        few.train = replace(whole.train, clips=whole.train.clips.take(whole.train.clips.draw(shots, seed)))
        return few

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
        views = self.scored_views(typed_views)
        if (part, tuple(views)) not in self._parts:
            if not (found := self._located.get((part, tuple(views)))):
                found = self._located[part, tuple(views)] = self._select(part, views, skip_views=True)
            if part == "test":
                self._refuse_leaks(self.whole.train.clips, found.clips)
                self._refuse_leaks(self.val.clips, found.clips)
            self._parts[part, tuple(views)] = found
        return self._parts[part, tuple(views)]

    @cached_property
    def classes(self) -> list[str]:
        return sorted(set(self.train.clips.labels))

    @cached_property
    def threshold_digest(self) -> str:
        return digest([self.sampling.model_dump(), self.whole.train.clips.digest])

    @cached_property
    def training_digest(self) -> str:
        return digest([self.threshold_digest, self.val.clips.digest])

    def labels(self, clips: ClipSet) -> np.ndarray:
        return label_numbers(clips.labels, self.classes)

    def augmented(self, count: int, flip: bool) -> ClipSet:
        """The training clips, with the rows of their first `count` variants."""
        clips = self.train.clips.with_variants(self.cache, count, flip)
        if (clips.rows < 0).any():
            command = self.extract_command(self.train_views) + f" --augment {count}" + " --flip" * flip
            raise NotExtracted(f"The cache lacks {count} augmented variants of the training clips. Run `{command}`.")
        return clips

    def _select(self, part: str, views: Sequence[str], skip_views: bool) -> PartClips:
        table = self.clips(views, [part])
        clips, faults = locate_clips(table, self.cache, self.sampling)
        self._refuse_replaced(clips, part)
        needed, held = clips.cached_frames(np.full(len(clips), part == "train"))
        outside = np.isin(np.arange(len(clips)), list(faults))
        too_short = (clips.ends - clips.starts < self.settings.min_frames) & ~outside
        usable = (held == needed) & ~outside & ~too_short

        left_out, skipped = {}, []
        for view in views:
            in_view = pc.equal(clips.table["view"], view).to_numpy()
            annotated = pc.sum(pc.equal(table["view"], view), min_count=0).as_py()
            missing = annotated - int((in_view & (usable | too_short)).sum())
            if missing:
                self.cache.index.refuse_damage(
                    f"Clips of {some(self._lacking(table, clips, usable, view), 3)} are absent"
                )
            if missing and skip_views and not held[in_view].any():
                skipped.append(view)
            elif missing and not self.settings.exclude_missing:
                causes = [cause for clip, cause in faults.items() if in_view[clip]]
                raise NotExtracted(
                    f"{missing:,} of {annotated:,} {part} clips of {view} are not in the cache {self.cache.path.name}"
                    f" (videos: {some(self._lacking(table, clips, usable | too_short, view), 3)}). "
                    + "".join(f"{cause}. " for cause in causes[:1])
                    + f"Run `{self.extract_command([view])} --part {part}`, or leave them out with --exclude-missing."
                )
            elif annotated:
                left_out[view] = LeftOut(
                    missing=missing,
                    too_short=int((in_view & too_short).sum()),
                    zero_length=self.empty_clips(view, part),
                    trimmed=int((in_view & usable & clips.trimmed).sum()),
                )
                if summary := left_out[view].summary():
                    self._note(f"Of the {part} clips of {view}: {summary}.")
        if skipped:
            self._note(f"Skipping {', '.join(skipped)}: none of the {part} clips is extracted.")
        return PartClips(clips.take(np.flatnonzero(usable)), left_out, skipped)

    @staticmethod
    def _lacking(table: pa.Table, clips: ClipSet, served: np.ndarray, view: str) -> list[str]:
        """The videos of a view that have clips in `table` which are not served."""
        wanted, have = (
            Counter(t.filter(pc.equal(t["view"], view))["video"].to_pylist())
            for t in (table, clips.table.filter(served))
        )
        return list(wanted - have)

    def extract_command(self, views: Sequence[str]) -> str:
        usual = (self.task, self.split) == self.manifest.resolve(None, None)
        task = {} if usual else {"task": self.task, "split": self.split}
        command = command_line("extract", cache=self.cache.path.name, view=list(views), **task)
        return f"{command} {self.sampling.options()}"

    def _refuse_replaced(self, clips: ClipSet, part: str) -> None:
        """The videos need not be at hand. One that is must be what was encoded."""
        videos = {name: self.cache.videos[name] for name in clips.table["video"].unique().to_pylist()}
        command = f"`{self.extract_command(distinct(clips.table['view']))} --part {part}`"
        check = SourceCheck.shared(self.workspace, self.manifest)
        if names := check.replaced(list(videos.values()), overview=self._quiet):
            raise Replaced(f"{self.manifest.path(names[0])} has been replaced since it was encoded. Run", command)
        if fault := rate_fault(self.workspace, self.manifest, clips.table, videos):
            raise Replaced(fault, command)

    @staticmethod
    def _refuse_leaks(first: ClipSet, second: ClipSet) -> None:
        """Import checks by name. Only here do copies of a video show, and spans given in different units."""
        videos, starts, ends = (
            np.concatenate([getattr(first, name), getattr(second, name)]) for name in ("uncropped", "starts", "ends")
        )
        in_first = np.arange(len(first) + len(second)) < len(first)
        if pair := shared_frames(videos, starts, ends, in_first, ~in_first):
            rows = (first.table.slice(pair[0], 1), second.table.slice(pair[1] - len(first), 1))
            a, b = (
                "the {part} clip {video} (frames {start_frame} to {end_frame})".format(**r.to_pylist()[0]) for r in rows
            )
            raise UserError(f"The same frames are in {a} and in {b}. Remove one from the manifest and import it again.")
