"""Frozen image models by name. This module owns transformers and open_clip."""

import contextlib
import functools
import hashlib
import inspect
import json
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from tmask_cache.cache.identity import Identity, layer_name
from tmask_cache.cache.settings import Encoding
from tmask_cache.errors import UserError, some
from tmask_cache.system.files import digest, user_path
from tmask_cache.system.resources import cores
from tmask_cache.video.pixels import PREPROCESSING_VERSION

NAMED = {
    **{f"dinov2-{size}": f"hf:facebook/dinov2-{size}" for size in ("small", "base", "large")},
    **{f"dinov2-{size}-reg": f"hf:facebook/dinov2-with-registers-{size}" for size in ("small", "base", "large")},
    "clip-vit-b16": "open_clip:hf-hub:timm/vit_base_patch16_clip_224.openai",
}
_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}


@dataclass(frozen=True)
class Backbone:
    name: str
    model: nn.Module
    whole: Callable[[Tensor], Tensor]
    """Normalised images to the last block's tokens after the final LayerNorm: any CLS and registers, then patches."""
    layers: nn.ModuleList
    norm: nn.Module
    patch_size: int
    dim: int
    mean: list[float]
    std: list[float]
    architecture: str
    """What decides the output besides the weights."""

    @property
    def blocks(self) -> int:
        return len(self.layers)

    @functools.cached_property
    def weights(self) -> str:
        return _weights_digest(self.model)

    def run(self, images: Tensor, blocks: Sequence[int]) -> list[Tensor]:
        """The tokens of these blocks, from one pass that stops after the deepest."""
        found: dict[int, Tensor] = {}

        def keep(block: int, module: nn.Module, given: Any, output: Any) -> None:
            found[block] = self.norm(output[0] if isinstance(output, tuple) else output)
            if block == max(blocks):
                raise StopIteration

        with contextlib.ExitStack() as hooks, contextlib.suppress(StopIteration):
            for block in set(blocks) - {self.blocks}:
                hooks.enter_context(self.layers[block - 1].register_forward_hook(functools.partial(keep, block)))
            found[self.blocks] = self.whole(images)
        return [found[block] for block in blocks]

    def identity(self, encoding: Encoding) -> Identity:
        """`encoding` has a resolved precision."""
        side, rest = divmod(encoding.image_size, self.patch_size)
        if rest:
            raise UserError(
                f"{self.name} cuts images into patches of {self.patch_size} pixels, and the image size "
                f"{encoding.image_size} is no multiple of that. Try --image-size {(side + 1) * self.patch_size}."
            )
        if (encoding.layer or 1) > self.blocks:
            raise UserError(
                f"{self.name} has {self.blocks} blocks, so there is no layer {encoding.layer}. "
                f"Give --layer a number from 1 to {self.blocks}."
            )
        return Identity(
            **encoding.model_dump(exclude={"layer"}),
            weights=self.weights,
            architecture=self.architecture,
            layer=layer_name(encoding.layer, self.blocks),
            blocks=self.blocks,
            mean=self.mean,
            std=self.std,
            preprocessing=PREPROCESSING_VERSION,
            patches=side * side,
            dim=self.dim,
        )


def load_backbone(name: str, image_size: int) -> Backbone:
    source = NAMED.get(name, name)
    folder = user_path(name)
    if name not in NAMED and (folder / "open_clip_config.json").exists():
        source = f"open_clip:local-dir:{folder}"
    elif name not in NAMED and (folder / "config.json").exists():
        source = f"hf:{folder}"
    library, _, model = source.partition(":")
    if library not in ("hf", "open_clip") or not model:
        raise UserError(
            f"There is no backbone {name!r}. Give one of {', '.join(NAMED)}, hf:ID, open_clip:NAME:PRETRAINED, "
            "or a folder that holds a config.json or an open_clip_config.json."
        )
    try:
        backbone = from_transformers(name, model) if library == "hf" else _from_open_clip(name, model, image_size)
    except (OSError, RuntimeError, SafetensorError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"The backbone {name} could not be loaded: {cause}\n{_remedy(library, model)}") from error
    backbone.model.eval().requires_grad_(False)
    return backbone


def _remedy(library: str, model: str) -> str:
    if Path(model.removeprefix("local-dir:")).is_absolute():
        return "Check that the folder is a whole copy of the model, with its weights and no broken links."
    on_hub = library == "hf" or model.startswith("hf-hub:")
    fetch = f"run `hf download {model.removeprefix('hf-hub:')} --local-dir FOLDER`" if on_hub else "save the model"
    return (
        "Check the name and the connection, and that HF_HUB_OFFLINE is not set: the weights are downloaded once. "
        f"To stay offline, {fetch} on another machine, copy its folder here, and give that as --backbone FOLDER."
    )


def from_transformers(name: str, source: str) -> Backbone:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    whole, loading = transformers.AutoModel.from_pretrained(source, dtype=torch.float32, output_loading_info=True)
    model = getattr(whole, "vision_model", whole)
    config = getattr(whole.config, "vision_config", whole.config)
    if not isinstance(getattr(config, "patch_size", None), int) or not hasattr(config, "hidden_size"):
        raise UserError(f"{name} is a {config.model_type} model. A backbone must be a plain vision transformer.")
    if absent := sorted(key for key in loading["missing_keys"] if "pooler" not in key):
        raise UserError(f"The weights of {name} lack {some(absent, 3)}, which would be random. Download them again.")
    if hasattr(model, "pooler"):
        model.pooler = None  # Unused here, and random in many checkpoints, which would change the fingerprint.

    options = {key: True for key in ("interpolate_pos_encoding",) if key in inspect.signature(model.forward).parameters}
    # transformers' CLIP, unlike its other models, applies the final LayerNorm to the CLS token alone.
    final = model.post_layernorm if config.model_type.startswith("clip") else nn.Identity()
    preprocessor = _preprocessor(name, source, config.model_type)
    described = (
        getattr(config, key, "") for key in ("model_type", "num_attention_heads", "hidden_act", "layer_norm_eps")
    )
    return Backbone(
        name,
        model,
        lambda images: final(model(pixel_values=images, **options).last_hidden_state),
        next(m for m in model.modules() if isinstance(m, nn.ModuleList) and len(m) == config.num_hidden_layers),
        next(getattr(model, key) for key in ("layernorm", "post_layernorm", "norm", "rms_norm") if hasattr(model, key)),
        config.patch_size,
        config.hidden_size,
        preprocessor["image_mean"],
        preprocessor["image_std"],
        " ".join(map(str, described)),
    )


def _preprocessor(name: str, source: str, model_type: str) -> Any:
    from transformers.utils import cached_file

    file = cached_file(source, "preprocessor_config.json", _raise_exceptions_for_missing_entries=False)
    described = json.loads(Path(file).read_bytes()) if file else {}
    if _IMAGENET.keys() <= described.keys():
        return described
    if model_type.startswith("dinov2"):
        return _IMAGENET
    raise UserError(f"{name} has no preprocessor_config.json with image_mean and image_std. Add the model's own.")


def _from_open_clip(name: str, source: str, image_size: int) -> Backbone:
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
    whole = open_clip.create_model(
        model_name, tag or None, force_quick_gelu=quick, force_image_size=image_size, require_pretrained=True
    )
    model = whole.visual
    if not isinstance(model, open_clip.transformer.VisionTransformer) or model.attn_pool is not None:
        raise UserError(f"The image tower of {name} is not a plain vision transformer, which a backbone must be.")

    def run(images: Tensor) -> Tensor:
        last = model.forward_intermediates(
            images, 1, normalize_intermediates=True, intermediates_only=True, output_fmt="NLC", output_extra_tokens=True
        )
        return torch.cat([last["image_intermediates_prefix"][0], last["image_intermediates"][0]], dim=1)

    block = model.transformer.resblocks[0]
    return Backbone(
        name,
        model,
        run,
        model.transformer.resblocks,
        model.ln_post,
        model.patch_size[0],
        model.conv1.out_channels,
        list(model.preprocess_cfg["mean"]),
        list(model.preprocess_cfg["std"]),
        f"open_clip {block.attn.num_heads} {type(block.mlp.gelu).__name__}",
    )


def _weights_digest(model: nn.Module) -> str:
    """Of the values alone: the libraries rename their parameters between releases."""
    with ThreadPoolExecutor(cores()) as pool:
        arrays = [parameter.detach().contiguous().numpy() for parameter in model.parameters()]
        return digest(sorted(pool.map(lambda array: hashlib.sha256(array).hexdigest(), arrays)))
