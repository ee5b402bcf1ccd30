"""Models, and groups of them that take a batch together. The trainer knows no more of a model than this."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from tmask_cache.data.batches import Needs
from tmask_cache.data.windows import Batch
from tmask_cache.errors import UserError
from tmask_cache.probes.base import Clips, Probe, StackableProbe
from tmask_cache.probes.catalogue import BUILT_IN
from tmask_cache.system.hardware import to_device
from tmask_cache.system.plugins import seeded
from tmask_cache.tmask.masks import temporal_mask
from tmask_cache.tmask.noise import seeded_noise
from tmask_cache.tmask.rules import Mask

Masks = dict[Mask, Tensor]
"""Those of one batch, so that each rule runs once for all the models that have it."""


@dataclass(frozen=True, eq=False)
class Model:
    """A probe and the way in which it is shown a batch."""

    probe: Probe
    mask: Mask | None = None
    train_queries: int | None = None
    seed: int = 0
    precision: str = "float32"

    @cached_property
    def built_in(self) -> bool:
        return type(self.probe) in BUILT_IN.values()

    @property
    def stackable(self) -> bool:
        return self.built_in and isinstance(self.probe, StackableProbe) and type(self.probe.classifier) is nn.Linear

    def keep(self, batch: Batch, masks: Masks) -> Tensor | None:
        if self.mask and self.mask not in masks:
            assert batch.distances is not None
            masks[self.mask] = self.mask.keep(batch.tokens, batch.distances, batch.seeds)
        return masks[self.mask] if self.mask else None

    def autocast(self, device: torch.device) -> torch.autocast:
        return torch.autocast(device.type, torch.bfloat16, self.precision == "bfloat16")

    def extra_loss(self, labels: Tensor) -> Tensor | None:
        if self.built_in:
            return None
        with self.autocast(labels.device):
            return self.probe.extra_loss(labels)

    @torch.no_grad()
    def logits(self, embeddings: Tensor) -> Tensor:
        """Of trained weights, in float32."""
        device = next(self.probe.parameters()).device
        pieces = (rows.to(device, copy=True) for rows in embeddings.split(4096))  # A user's layer may work in place.
        return torch.cat([self.probe.eval().classifier(rows).cpu() for rows in pieces])


def needs_of(models: Sequence[Model]) -> Needs:
    return Needs(
        patches=any(model.probe.reads_patches for model in models),
        distances=any(model.mask for model in models),
        inverse_norm=any(model.built_in and model.probe.uses_inverse_norm for model in models),
        motion=any(model.built_in and model.probe.uses_motion for model in models),
    )


class Single:
    """One model by itself, in passes of as many clips as it wants."""

    def __init__(self, model: Model, scratch: bool = False) -> None:
        self.models, self._scratch = [model], scratch
        self.weights: dict[str, Tensor] = {n: p for n, p in model.probe.named_parameters() if p.requires_grad}

    def keep(self, batch: Batch, masks: Masks) -> Tensor | None:
        keep = self.models[0].keep(batch, masks)
        return None if keep is None else keep[None]

    def passes(self, batch: Batch, keep: Tensor | None, training: bool) -> Iterator[tuple[slice, Tensor]]:
        """Some clips, with their logits in training and else their embeddings: [models, clips, width].

        In training, `backward` follows each pass.
        """
        (model,), tokens = self.models, batch.tokens
        count, queries = tokens.shape[1:-1].numel(), model.train_queries if training else None
        # Other code may change the tokens, and what was measured on them would then be wrong.
        clips = Clips(tokens, None if keep is None else keep[0], scratch=self._scratch and training)
        if model.built_in:
            clips = replace(clips, inverse_norm=batch.inverse_norm, motion=batch.motion)
        if queries and queries < count + model.probe.own_tokens:
            # Inverted seeds, so that the queries are independent of a random mask.
            noise = seeded_noise(~to_device(batch.seeds, tokens.device), count + model.probe.own_tokens)
            clips = replace(clips, queries=noise.topk(queries, sorted=False).indices)
        at_once = model.probe.clips_per_pass(count, tokens.device, queries) or len(clips)
        for start in range(0, len(clips), at_once):
            piece = slice(start, start + at_once)
            yield piece, self._run(replace(clips[piece], seed=int(batch.seeds[start])), training)[None]

    def backward(self, logits: Tensor, gradient: Tensor) -> None:
        logits.backward(gradient)

    def _run(self, clips: Clips, training: bool) -> Tensor:
        (model,), device = self.models, clips.tokens.device
        with ExitStack() as guards:
            if not model.built_in:
                # Other code may draw random numbers, and may write to a batch that other models read too.
                guards.enter_context(seeded(clips.seed, device))
                guards.enter_context(model.autocast(device))
                clips = replace(clips, **{n: v.clone() for n, v in vars(clips).items() if isinstance(v, Tensor)})  # type: ignore[arg-type]
                guards.enter_context(_explaining_batch_norm())
            embeddings = model.probe.embed(clips)
            if embeddings.shape[:-1] != (len(clips),):
                raise UserError(
                    f"{type(model.probe).__name__}.embed returned shape {tuple(embeddings.shape)} for {len(clips)} "
                    "clips. An embedding is [clips, width]."
                )
            return (model.probe.classifier(embeddings.float()) if training else embeddings).float()


@contextmanager
def _explaining_batch_norm() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if "more than 1 value per channel" not in str(error):
            raise
        raise UserError(
            "The probe has a BatchNorm, and was given one clip: an epoch's last, or all that `clips_per_pass` or the "
            "memory allows. Use LayerNorm, which does not depend on how clips are batched."
        ) from error


class Stack:
    """Small probes of one class as one model, so that the number of operations does not grow with them.

    Each probe's parameters become views of the stack's, and so stay up to date.
    """

    def __init__(self, models: Sequence[Model]) -> None:
        self.models, self._probe = list(models), models[0].probe
        parameters = [dict(model.probe.named_parameters()) for model in models]
        self.weights = {name: stack_in_place([p[name] for p in parameters]).requires_grad_() for name in parameters[0]}
        self._classifier = self.weights["classifier.weight"].detach(), self.weights["classifier.bias"].detach()[:, None]
        masks = [model.mask for model in models]
        self._one_mask, self._taus = len(set(masks)) == 1, None
        if not self._one_mask and all(mask is None or mask.rule == "tmask" for mask in masks):
            taus = [mask.tau if mask else -torch.inf for mask in masks]
            self._taus = torch.tensor(taus).view(-1, 1, 1, 1).to(next(self._probe.parameters()).device)

    def keep(self, batch: Batch, masks: Masks) -> Tensor | None:
        """[models, clips, frames, patches], or one for all."""
        if self._one_mask:
            keep = self.models[0].keep(batch, masks)
            return None if keep is None else keep[None]
        assert batch.distances is not None
        if self._taus is not None:
            return temporal_mask(batch.distances, self._taus)
        everything = batch.tokens.new_ones(batch.tokens.shape[:3], dtype=torch.bool)
        return torch.stack([everything if (keep := m.keep(batch, masks)) is None else keep for m in self.models])

    def passes(self, batch: Batch, keep: Tensor | None, training: bool) -> Iterator[tuple[slice, Tensor]]:
        assert isinstance(self._probe, StackableProbe)
        clips = Clips(batch.tokens, inverse_norm=batch.inverse_norm, motion=batch.motion)
        embeddings = self._probe.embed_stack(self.weights, clips, keep)
        if not training:
            yield slice(None), embeddings
            return
        self._awaiting_backward, (weight, bias) = [embeddings], self._classifier
        yield slice(None), torch.baddbmm(bias, embeddings.detach(), weight.mT)

    def backward(self, logits: Tensor, gradient: Tensor) -> None:
        """The last layer's gradients by hand, since autograd would take longer than all else of a linear probe."""
        embeddings = self._awaiting_backward.pop()
        for name, change in (("weight", torch.bmm(gradient.mT, embeddings.detach())), ("bias", gradient.sum(1))):
            parameter = self.weights[f"classifier.{name}"]
            parameter.grad = change if parameter.grad is None else parameter.grad.add_(change)
        if embeddings.requires_grad:
            embeddings.backward(torch.bmm(gradient, self._classifier[0]))


Group = Single | Stack


def stack_in_place(tensors: Sequence[Tensor]) -> Tensor:
    """Stack the tensors, and make each a view of its place in the stack."""
    stacked = torch.stack([tensor.detach() for tensor in tensors])
    for tensor, place in zip(tensors, stacked, strict=True):
        tensor.data = place
    return stacked


def group_models(models: Sequence[Model], scratch: bool = False) -> list[Group]:
    stacks: dict[Hashable, list[Model]] = defaultdict(list)
    for model in models:
        if model.stackable:
            # Probes that were trained on different clips may differ in their classes, and in the tokens' unit.
            key: tuple = type(model.probe), model.probe.classifier.out_features, getattr(model.probe, "token_rms", None)
            stacks[key].append(model)
    return [*map(Stack, stacks.values()), *(Single(model, scratch) for model in models if not model.stackable)]
