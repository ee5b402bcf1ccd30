"""Backbones that open_clip loads. This module owns that library."""

import functools
import logging
from collections.abc import Callable
from typing import Any

from torch import nn

from tmask_cache.backbones.backbone import Backbone, BlockWeights, Standard, affine, perceptron
from tmask_cache.backbones.products import Activation
from tmask_cache.backbones.text import Clip, TextSide
from tmask_cache.errors import UserError, some


def from_open_clip(name: str, source: str, image_size: int) -> Backbone:
    import open_clip

    logging.getLogger("open_clip").setLevel(logging.ERROR)
    model_name, tag = source, ""
    if not source.startswith(("hf-hub:", "local-dir:")):
        model_name, _, tag = source.partition(":")
        if not tag:
            tags = some(open_clip.list_pretrained_tags_by_model(model_name)) or "none, so check the model's name"
            raise UserError(f"Say which weights to use, as in {name}:PRETRAINED. open_clip knows: {tags}.")
    # open_clip only warns when weights that were trained with QuickGELU meet a plain GELU.
    quick = bool(tag and open_clip.get_pretrained_cfg(model_name, tag).get("quick_gelu"))
    create = functools.partial(
        open_clip.create_model, model_name, tag or None, force_quick_gelu=quick, require_pretrained=True
    )
    model = create(force_image_size=image_size).visual.eval().requires_grad_(False)
    if not isinstance(model, open_clip.transformer.VisionTransformer) or model.attn_pool is not None:
        raise UserError(f"The image tower of {name} is not a plain vision transformer, which a backbone must be.")
    block = model.transformer.resblocks[0]
    return Clip(
        name,
        model,
        model,
        model.transformer.resblocks,
        model.ln_post,
        model.patch_size[0],
        model.conv1.out_channels,
        list(model.preprocess_cfg["mean"]),
        list(model.preprocess_cfg["std"]),
        f"open_clip {block.attn.num_heads} {type(block.mlp.gelu).__name__}",
        _standard(model, block) if type(block) is open_clip.transformer.ResidualAttentionBlock else None,
        text=lambda: _text_side(model_name, create()),
    )


def _standard(model: Any, block: Any) -> Standard:
    first_norm = model.ln_pre if isinstance(model.ln_pre, nn.LayerNorm) else None
    return Standard(model.conv1, first_norm, block.attn.num_heads, _activation(block), _block_weights)


def _activation(block: Any) -> Activation:
    if not isinstance(block.mlp.gelu, nn.GELU):
        return "silu"
    return "gelu_tanh" if block.mlp.gelu.approximate == "tanh" else "gelu"


def clip_tokens(model_name: str | None = None) -> Callable[[str], list[int]] | None:
    """CLIP's own tokeniser, which open_clip ships. None for a model that has another."""
    import open_clip

    found = open_clip.get_tokenizer(model_name) if model_name else open_clip.SimpleTokenizer()
    if not isinstance(found, open_clip.SimpleTokenizer):
        return None
    return lambda text: [found.sot_token_id, *found.encode(text), found.eot_token_id]


def _text_side(model_name: str, whole: Any) -> TextSide | None:
    """Of a model that is built as OpenAI's."""
    import open_clip

    if type(whole) is not open_clip.CLIP or whole.attn_mask is None or not (tokenise := clip_tokens(model_name)):
        return None
    blocks, projections = whole.requires_grad_(False).transformer.resblocks, (whole.text_projection, whole.visual.proj)
    if not (
        (whole.text_pool_type, whole.visual.pool_type) == ("argmax", "tok")
        and type(blocks[0]) is open_clip.transformer.ResidualAttentionBlock
        and all(isinstance(projection, nn.Parameter) for projection in projections)
        and max(tokenise("")) < whole.vocab_size
    ):
        return None
    return TextSide(
        tokenise,
        whole.token_embedding.weight,
        whole.positional_embedding,
        [_block_weights(block) for block in blocks],
        blocks[0].attn.num_heads,
        _activation(blocks[0]),
        whole.ln_final,
        whole.text_projection.T,
        whole.visual.proj.T,
        whole.logit_scale.exp().item(),
    )


def _block_weights(block: Any) -> BlockWeights:
    scale1, scale2 = (getattr(part, "gamma", None) for part in (block.ls_1, block.ls_2))
    mlp = perceptron(block.mlp.c_fc, block.mlp.c_proj, scale2, quick=not isinstance(block.mlp.gelu, nn.GELU))
    qkv = block.attn.in_proj_weight, block.attn.in_proj_bias
    return BlockWeights(block.ln_1, qkv, affine(block.attn.out_proj, scale1), block.ln_2, *mlp)
