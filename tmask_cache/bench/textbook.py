"""Each probe as a textbook would write it, on the same parameters as its fast form.

These are the benchmarks' baselines and the tests' oracles, and what ONNX graphs hold: `len` would fix a graph's number
of clips. Attention is `nn.MultiheadAttention` with a key padding mask and `need_weights=False`, which selects PyTorch's
fused kernel.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tmask_cache.probes import motion
from tmask_cache.probes.attentive import AttentiveProbe
from tmask_cache.probes.flow import GAINS, MOTION_FLOOR, FlowProbe
from tmask_cache.probes.linear import LinearProbe
from tmask_cache.probes.self_attention import SelfAttentionProbe
from tmask_cache.probes.step import StepProbe
from tmask_cache.probes.tempo import NOISE_FLOOR, TempoProbe, pooled_tokens


def _attend(attention: nn.MultiheadAttention, queries: Tensor, keys: Tensor, keep: Tensor | None) -> Tensor:
    return attention(queries, keys, keys, key_padding_mask=None if keep is None else ~keep, need_weights=False)[0]


def textbook_mask(tokens: Tensor, tau: float) -> Tensor:
    moving = (tokens[:, 1:] - tokens[:, :-1]).abs().mean(-1) >= tau
    return torch.cat([torch.ones_like(moving[:, :1]), moving], dim=1)


def textbook_linear(probe: LinearProbe, tokens: Tensor, cls: Tensor) -> Tensor:
    return probe.classifier(torch.cat([cls, tokens.mean(2)], dim=-1).mean(1))


def textbook_attn(probe: AttentiveProbe, tokens: Tensor, keep: Tensor | None) -> Tensor:
    x = probe.token_norm(tokens.flatten(1, 2))
    query = probe.query.expand(x.shape[0], 1, -1)
    query = query + _attend(probe.attention, query, x, None if keep is None else keep.flatten(1))
    return probe.classifier((query + probe.mlp(probe.mlp_norm(query)))[:, 0])


def textbook_self_attn(probe: SelfAttentionProbe, tokens: Tensor, keep: Tensor | None) -> Tensor:
    x = tokens.flatten(1, 2)
    normed = probe.token_norm(x)
    x = x + _attend(probe.attention, normed, normed, None if keep is None else keep.flatten(1))
    return probe.classifier((x + probe.mlp(probe.mlp_norm(x))).mean(1))


def textbook_step(probe: StepProbe, tokens: Tensor, keep: Tensor | None) -> Tensor:
    x = torch.cat([probe.cls.expand(tokens.shape[0], 1, -1), (tokens + probe.temporal[:, None]).flatten(1, 2)], dim=1)
    keep = None if keep is None else F.pad(keep.flatten(1), (1, 0), value=True)
    return probe.classifier(_attend(probe.attention, x, x, keep).mean(1))


def textbook_tempo(probe: TempoProbe, tokens: Tensor, keep: Tensor | None) -> Tensor:
    return probe.classifier(_tempo_embedding(probe, tokens, keep))


def _tempo_embedding(probe: TempoProbe, tokens: Tensor, keep: Tensor | None) -> Tensor:
    scores = tokens / probe.token_rms @ probe.directions.T
    weights = (scores if keep is None else scores.masked_fill(~pooled_tokens(keep)[..., None], -torch.inf)).softmax(2)
    whole, moving = (
        torch.einsum("cfph,cfpd,hde->cfhe", weights, x / probe.token_rms, probe.value_weight).flatten(2)
        for x in (tokens, tokens - tokens.mean(1, keepdim=True))
    )
    parts = whole.mean(1), (probe.cosines @ F.gelu(moving)).flatten(1)
    return torch.cat([F.rms_norm(part, part.shape[1:], eps=NOISE_FLOOR) for part in parts], dim=1)


def textbook_flow(probe: FlowProbe, tokens: Tensor, keep: Tensor | None) -> Tensor:
    described = zip(*(_motion_parts(clip / probe.token_rms) for clip in tokens), strict=True)
    parts = [
        gain * part / (part.square().mean(1, keepdim=True) + MOTION_FLOOR).sqrt()
        for gain, part in zip(GAINS, map(torch.stack, described), strict=True)
    ]
    return probe.classifier(torch.cat([_tempo_embedding(probe, tokens, keep), *parts], dim=1))


def _motion_parts(clip: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The flow, the change and the distances between frames of one clip."""
    rows, columns = motion.grid_of(clip.shape[1])
    x = clip.unflatten(1, (rows, columns)).permute(0, 3, 1, 2)
    step, padded = x.diff(dim=0), F.pad(x[1:] + x[:-1], (1, 1, 1, 1), "replicate")
    across = (step * (padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2])).mean(1)
    down = (step * (padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1])).mean(1)

    def evenly(reach: float, count: int) -> Tensor:
        return torch.linspace(-reach, reach, count, device=clip.device)

    def shares(places: Tensor, centres: Tensor) -> Tensor:
        bells = torch.exp(-2 * ((places[:, None] - centres).double() / (centres[1] - centres[0])) ** 2)
        return (bells / bells.sum(1, keepdim=True)).float()

    weight = step.square().mean(1).square().sum((0, 1)) + motion.TINY
    centre = weight @ evenly(1, columns) / weight.sum()
    by_row = shares(evenly(1, rows), evenly(motion.ROW_REACH, motion.ROWS))
    by_column = shares(evenly(1, columns) - centre, evenly(motion.COLUMN_REACH, motion.COLUMNS))

    def course(maps: Tensor, terms: int) -> Tensor:
        zoned = torch.einsum("tkrc,cx,ry->tkxy", maps, by_column, by_row) * motion.ROWS * motion.COLUMNS
        zoned, steps = (zoned / (rows * columns)).sqrt().flatten(1), len(maps)
        time = (torch.arange(steps, device=clip.device)[:, None] + 0.5) / steps
        waves = (torch.cos(torch.pi * term * time) * (2**0.5 if term else 1) for term in range(min(terms, steps)))
        return torch.cat([(wave * (zoned - zoned.mean())).mean(0) for wave in waves])

    compared = clip[:: -(-len(clip) // motion.COMPARED_FRAMES)].flatten(1)
    apart = F.pdist(compared) / compared.shape[1] ** 0.5
    return (
        course(torch.stack([across, down, -across, -down], dim=1).relu(), motion.FLOW_TERMS),
        course((x - x.mean(0)).square().mean(1, keepdim=True), motion.CHANGE_TERMS),
        apart - apart.mean(),
    )
