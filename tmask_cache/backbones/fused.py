"""One forward pass for every standard vision transformer, with few steps between its matrix products."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tmask_cache.backbones.backbone import Affine, Backbone, BlockWeights, Standard
from tmask_cache.backbones.products import (
    Activation,
    Product,
    Strassen,
    ThreadBuffers,
    attention_for,
    product,
    strassen_pays,
)


class Block:
    """Products take and give `dtype`. The residual stream stays float32."""

    def __init__(
        self, weights: BlockWeights, standard: Standard, dtype: torch.dtype, scratch: ThreadBuffers | None
    ) -> None:
        def prepare(layer: Affine, activation: Activation = "none") -> Product:
            return Strassen(*layer, activation, scratch) if scratch else product(*layer, dtype, activation)

        self._qkv, self._project = prepare(weights.qkv), prepare(weights.project)
        self._expand, self._contract = prepare(weights.expand, standard.activation), prepare(weights.contract)
        self._norm1, self._norm2 = ((norm.weight, norm.bias, norm.eps) for norm in (weights.norm1, weights.norm2))
        self._attention = attention_for(dtype, weights.qkv[0].device)
        self._heads, self._dtype = standard.heads, dtype

    def apply(self, stream: Tensor, tokens: int) -> Tensor:
        """In place, on [frames, rows, dim]. Rows past `tokens` are padding, to which nothing attends."""
        qkv = self._qkv(F.layer_norm(stream, stream.shape[-1:], *self._norm1).to(self._dtype))
        query, key, value = qkv.unflatten(-1, (3, self._heads, -1)).permute(2, 0, 3, 1, 4)
        attended = self._attention(query, key[:, :, :tokens], value[:, :, :tokens])
        stream += self._project(attended.transpose(1, 2).flatten(2))
        stream += self._contract(self._expand(F.layer_norm(stream, stream.shape[-1:], *self._norm2).to(self._dtype)))
        return stream


Step = Callable[[Block, Tensor, int], Tensor]


@functools.cache
def compiled_step() -> Step:
    """One graph serves all blocks. Tuning by timing is off, since its choices would change the tokens' last bits."""
    return torch.compile(Block.apply, fullgraph=True, dynamic=False, options={"deterministic": True})


class Fused:
    """Gives what `Backbone.run` does, on the device that the backbone is on. Several threads may call it at once."""

    def __init__(self, backbone: Backbone, blocks: Sequence[int], image_size: int, dtype: torch.dtype) -> None:
        standard = backbone.standard
        assert standard is not None
        self._wanted, self._patch, self._norm = blocks, backbone.patch_size, backbone.norm
        self._first_norm = standard.first_norm or nn.Identity()
        kernel = standard.patchify.weight
        # Before any norm, tokens are a product of the pixels plus what a blank image gives: CLS, registers, positions.
        blank = kernel.new_zeros(1, 3, image_size, image_size)
        start = backbone.input_of(standard.first_norm or backbone.layers[0], blank)
        self._tokens = start.shape[1]
        self._first_patch = self._tokens - (image_size // self._patch) ** 2
        scratch = ThreadBuffers() if strassen_pays(backbone.dim, dtype, kernel.device) else None
        self._start = F.pad(start, (0, 0, 0, self._tokens % 2 if scratch else 0))
        # Always float32: in float16 this one product puts CLIP's last tokens 2% off.
        self._embed = product(kernel.permute(0, 2, 3, 1).flatten(1), None, torch.float32)
        layers = list(backbone.layers)[: max(blocks)]
        self._blocks = [Block(standard.block_weights(layer), standard, dtype, scratch) for layer in layers]

    def run(self, images: Tensor, step: Step = Block.apply) -> list[Tensor]:
        # [frames, grid row, grid column, y, x, colour]
        patches = images.unfold(2, self._patch, self._patch).unfold(3, self._patch, self._patch).movedim(1, -1)
        stream = self._start.repeat(len(images), 1, 1)
        stream[:, self._first_patch : self._tokens] += self._embed(patches.flatten(3).flatten(1, 2))
        stream, found = self._first_norm(stream), {}
        for number, block in enumerate(self._blocks, 1):
            stream = step(block, stream, self._tokens)
            if number in self._wanted:
                found[number] = self._norm(stream)[:, : self._tokens]
        return [found[number] for number in self._wanted]
