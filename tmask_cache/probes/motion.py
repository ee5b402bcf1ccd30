"""How a window's tokens move, whatever they show. Nothing here is learned, so it is computed once for each window.

Only products of differences between tokens are used. These say how far and which way a picture has changed, and
not what it looks like, so they carry over to another camera far better than tokens do.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

ROWS, COLUMNS = 8, 3
"""Of the zones that patches are pooled in."""
ROW_REACH, COLUMN_REACH = 0.9, 0.3
"""Where the outermost zones lie, in a picture from -1 to 1. Columns count from the centre of the motion."""
FLOW_TERMS, CHANGE_TERMS = 8, 6
COMPARED_FRAMES = 16
TINY = 1e-12
_PAIRS_AT_ONCE = {True: 8, False: 64}


def grid_of(patches: int) -> tuple[int, int]:
    """Rows and columns. Every backbone's grid is square."""
    rows = next(rows for rows in range(math.isqrt(patches), 0, -1) if patches % rows == 0)
    return rows, patches // rows


def motion_widths(frames: int) -> list[int]:
    """Of the flow, the change and the distances between frames, which `describe_motion` gives in this order."""
    zones, compared = ROWS * COLUMNS, len(range(0, frames, _compared_step(frames)))
    return [4 * zones * min(FLOW_TERMS, frames - 1), zones * min(CHANGE_TERMS, frames), compared * (compared - 1) // 2]


def describe_motion(tokens: Tensor) -> Tensor:
    """[clips, frames, patches, dim] to [clips, 1, width], in the tokens' unit."""
    x = tokens.float().unflatten(2, grid_of(tokens.shape[2]))
    change = x - x.mean(1, keepdim=True)
    compared = change[:, :: _compared_step(x.shape[1])].flatten(2)
    products = compared @ compared.mT / compared.shape[-1]
    return _describe(*_steps(x[:, :-1], x[:, 1:]), _mean_square(change).flatten(2), products)


def describe_overlapping(tokens: Tensor, places: Tensor) -> Tensor:
    """`describe_motion` of `tokens[places]`. Each two frames are multiplied once, however many windows hold them."""
    used, places = places.unique(return_inverse=True)
    x, every = tokens[used].float(), _compared_step(places.shape[1])
    pairs, pair_of = (places[:, :-1] * len(x) + places[:, 1:]).unique(return_inverse=True)
    grid = x.unflatten(1, grid_of(x.shape[1]))
    pieces = pairs.split(_PAIRS_AT_ONCE[x.is_cpu])
    steps = [_steps(grid[None, some // len(x)], grid[None, some % len(x)]) for some in pieces]
    speed, flow = (torch.cat(parts, dim=1)[0, pair_of] for parts in zip(*steps, strict=True))
    # Only differences between frames matter from here on, and small numbers round less.
    by_patch = (x - x.mean(0)).transpose(0, 1)
    products = (by_patch @ by_patch.mT / x.shape[2]).permute(1, 2, 0).contiguous()[places[..., None], places[:, None]]
    change = products.diagonal(dim1=1, dim2=2).mT - 2 * products.mean(2) + products.mean((1, 2))[:, None]
    return _describe(speed, flow, change.clamp(min=0), products[:, ::every, ::every].mean(3))


def _compared_step(frames: int) -> int:
    return -(-frames // COMPARED_FRAMES)


def _steps(before: Tensor, after: Tensor) -> tuple[Tensor, Tensor]:
    """From [clips, steps, rows, columns, dim]: each patch's squared speed, and its flow [clips, steps, 2, patches]."""
    step, both = after - before, after + before
    # Optical flow's numerator: the change over time, times the slope across the picture.
    flow = torch.stack([(_slope(both, axis) * step).mean(-1).flatten(2) for axis in (3, 2)], dim=2)
    return _mean_square(step), flow


def _describe(speed: Tensor, flow: Tensor, change: Tensor, products: Tensor) -> Tensor:
    """`change` is each patch's mean square about its mean over time. `products` are between whole frames."""
    zones = _zones(speed)
    flow = (torch.cat([flow.relu(), (-flow).relu()], dim=2).flatten(1, 2) @ zones).unflatten(1, (-1, 4)).flatten(2)

    squares = products.diagonal(dim1=1, dim2=2)
    apart = (squares[:, None] + squares[:, :, None] - 2 * products).clamp(min=0).sqrt()
    apart = torch.cat([apart[:, frame, frame + 1 :] for frame in range(apart.shape[1] - 1)], dim=1)

    courses = _course(flow.sqrt(), FLOW_TERMS), _course((change @ zones).sqrt(), CHANGE_TERMS)
    return torch.cat([*courses, apart - apart.mean(1, keepdim=True)], dim=1)[:, None]


def _mean_square(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1).square() / x.shape[-1]


def _slope(x: Tensor, axis: int) -> Tensor:
    """The next patch less the one before. At an edge, the patch itself stands in."""
    places, last = torch.arange(x.shape[axis], device=x.device), x.shape[axis] - 1
    return x.index_select(axis, (places + 1).clamp(max=last)) - x.index_select(axis, (places - 1).clamp(min=0))


def _zones(speed: Tensor) -> Tensor:
    """[clips, patches, zones]: each patch's weight in each zone's mean, from [clips, steps, rows, columns]."""
    y, x = (torch.linspace(-1, 1, count, device=speed.device) for count in speed.shape[2:])
    weight = speed.square().sum((1, 2)) + TINY
    x = x - (weight * x).sum(1, keepdim=True) / weight.sum(1, keepdim=True)
    shares = _shares(y, ROWS, ROW_REACH)[:, None, None] * _shares(x, COLUMNS, COLUMN_REACH)[:, None, :, :, None]
    return shares.flatten(3).flatten(1, 2) * (ROWS * COLUMNS / (y.shape[0] * x.shape[1]))


def _shares(places: Tensor, count: int, reach: float) -> Tensor:
    """Gaussians whose deviation is half their spacing, and which sum to 1 at each place."""
    offsets = places[..., None] - torch.linspace(-reach, reach, count, device=places.device)
    return (-0.5 * (offsets * (count - 1) / reach).square()).softmax(-1)


def _course(values: Tensor, terms: int) -> Tensor:
    """The first cosine terms over time of [clips, steps, zones], less the mean of all."""
    steps = values.shape[1]
    term, time = (torch.arange(count, device=values.device).float() for count in (min(terms, steps), steps))
    cosines = F.normalize(torch.cos(torch.pi * term[:, None] * (time + 0.5) / steps), dim=1) / steps**0.5
    return (cosines @ (values - values.mean((1, 2), keepdim=True))).flatten(1)
