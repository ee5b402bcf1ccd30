"""Backbones that transformers loads. This module owns that library."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tmask_cache.backbones.backbone import Backbone, BlockWeights, Standard, affine, grid_side, perceptron, tokens_of
from tmask_cache.backbones.products import Activation
from tmask_cache.backbones.proof import REQUIREMENT
from tmask_cache.backbones.text import Clip, TextSide
from tmask_cache.backbones.video_models import VIDEO_MODELS
from tmask_cache.errors import UserError, some

_IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
_STANDARD = ("dinov2", "dinov2_with_registers", "clip_vision_model", "siglip_vision_model", "vit")
_ACTIVATIONS: dict[str, Activation] = {"gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh", "quick_gelu": "silu"}


def from_transformers(name: str, source: str, image_size: int) -> Backbone:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    whole_config = transformers.AutoConfig.from_pretrained(source)
    if whole_config.model_type in VIDEO_MODELS:
        return _video_model(name, source, whole_config, image_size)
    model, config = _vision_tower(name, source, whole_config)
    side = grid_side(name, config.patch_size, image_size)
    stacks = (part for part in model.modules() if isinstance(part, nn.ModuleList))
    layers = next((stack for stack in stacks if len(stack) == config.num_hidden_layers), None)
    if not layers:
        raise UserError(f"{name} has no single stack of blocks. {REQUIREMENT}")
    described = _described(config)
    options = {key: True for key in ("interpolate_pos_encoding",) if key in inspect.signature(model.forward).parameters}

    def forward(images: Tensor) -> Any:
        if config.model_type != "vit_mae":
            return model(pixel_values=images, **options)
        # It sorts the patches by this noise.
        order = torch.arange(side * side, device=images.device).expand(len(images), -1)
        return model(pixel_values=images, noise=order, **options)

    # Version 0.1 cached wrong tokens for the models that get a further word here. It keeps those caches apart.
    if config.model_type == "vit_mae":
        config.mask_ratio = 0.0
        described.append("unshuffled")
    try:
        raw, returned = _short_pass(forward, layers, image_size)
    except (IndexError, RuntimeError, TypeError, ValueError) as error:
        native = getattr(config, "image_size", image_size)
        remedy = REQUIREMENT if native == image_size else f"It was made for --image-size {native}."
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"{name} cannot encode an image of {image_size} pixels ({cause}). {remedy}") from error
    norm = _applied_norm(model, layers, raw, returned)
    # CLIP and its kin apply the final LayerNorm to the CLS token alone, and BEiT to the mean token.
    if norm is None and _same(raw, returned):
        norm = getattr(model, "post_layernorm", None)
        if not config.model_type.startswith("clip"):
            described.append("normalised")
    if norm is None:
        raise UserError(f"{name} does not end in a LayerNorm after its last block. {REQUIREMENT}")
    kind = functools.partial(Clip, text=lambda: _text_side(source)) if whole_config.model_type == "clip" else Backbone
    return kind(
        name,
        model,
        forward,
        layers,
        norm,
        config.patch_size,
        config.hidden_size,
        *_normalisation(name, source, config.model_type),
        " ".join(map(str, described)),
        _standard(model, config),
    )


def _described(config: Any) -> list[Any]:
    return [getattr(config, key, "") for key in ("model_type", "num_attention_heads", "hidden_act", "layer_norm_eps")]


def _video_model(name: str, source: str, config: Any, image_size: int) -> Backbone:
    import transformers

    def load(class_name: str, *used: str) -> Any:
        model, loading = getattr(transformers, class_name).from_pretrained(
            source, config=config, dtype=torch.float32, output_loading_info=True
        )
        # Releases of the library differ in what they call VideoMAE's biases, and some drop the checkpoint's.
        if absent := sorted(key for key in loading["missing_keys"] if key.startswith(used)):
            raise UserError(
                f"The weights of {name} lack {some(absent, 3)}, which would be random. Download them again, and "
                "upgrade transformers."
            )
        return model.eval().requires_grad_(False)

    if not all(isinstance(size, int) for size in (config.patch_size, getattr(config, "image_size", 0))):
        raise UserError(f"{name} has sizes that are not single numbers. {REQUIREMENT}")
    grid_side(name, config.patch_size, image_size)
    # No weight holds the grid of VideoMAE's positions.
    described = _described(config) + ([config.image_size] if config.model_type == "videomae" else [])
    return Backbone(
        name,
        *VIDEO_MODELS[config.model_type](load, config, image_size),
        config.patch_size,
        config.hidden_size,
        *_normalisation(name, source, config.model_type),
        " ".join(map(str, described)),
        standard=None,
        tubelet=config.tubelet_size,
    )


def _vision_tower(name: str, source: str, whole_config: Any) -> tuple[Any, Any]:
    """The model and its configuration."""
    import transformers

    config = getattr(whole_config, "vision_config", whole_config)
    if any(hasattr(config, key) for key in ("num_frames", "tubelet_size")):
        raise UserError(f"{name} is a {config.model_type} model, which encodes several frames at once. {REQUIREMENT}")
    if not all(
        isinstance(getattr(config, key, None), int) for key in ("patch_size", "hidden_size", "num_hidden_layers")
    ):
        raise UserError(f"{name} is a {config.model_type} model. {REQUIREMENT}")
    if config.model_type == "siglip2_vision_model":
        raise UserError(f"{name} is a NaFlex model, which takes no plain images. Use siglip2-base, of fixed size.")

    norm_in_pooler = config.model_type in ("beit", "data2vec-vision") and config.use_mean_pooling
    options = {"add_pooling_layer": True} if norm_in_pooler else {}
    whole, loading = transformers.AutoModel.from_pretrained(
        source, config=whole_config, dtype=torch.float32, output_loading_info=True, **options
    )
    if absent := sorted(key for key in loading["missing_keys"] if norm_in_pooler or "pooler" not in key):
        raise UserError(f"The weights of {name} lack {some(absent, 3)}, which would be random. Download them again.")
    model = getattr(whole, "vision_model", whole)
    if norm_in_pooler:
        model.post_layernorm = model.pooler.layernorm
    if hasattr(model, "pooler"):
        model.pooler = None  # Unused here, and random in many checkpoints, which would change the fingerprint.
    return model.eval().requires_grad_(False), getattr(whole.config, "vision_config", whole.config)


def _text_side(source: str) -> TextSide | None:
    import transformers

    whole, loading = transformers.CLIPModel.from_pretrained(source, dtype=torch.float32, output_loading_info=True)
    text, config = whole.requires_grad_(False).text_model, whole.config.text_config
    try:
        tokeniser = transformers.AutoTokenizer.from_pretrained(source)
    except (OSError, ValueError):
        return None
    # From a folder without a tokeniser's files, the library makes one that knows no word.
    if loading["missing_keys"] or len(tokeniser) != config.vocab_size or config.hidden_act not in _ACTIVATIONS:
        return None
    return TextSide(
        lambda words: tokeniser(words, split_special_tokens=True)["input_ids"],
        text.embeddings.token_embedding.weight,
        text.embeddings.position_embedding.weight,
        [_block_weights(block, config.hidden_act == "quick_gelu") for block in text.encoder.layers],
        config.num_attention_heads,
        _ACTIVATIONS[config.hidden_act],
        text.final_layer_norm,
        whole.text_projection.weight,
        whole.visual_projection.weight,
        whole.logit_scale.exp().item(),
    )


def _short_pass(forward: Callable[[Tensor], Any], layers: nn.ModuleList, image_size: int) -> tuple[Tensor, Any]:
    """The last block's tokens and those that the model returns. To save time, each block repeats the first's."""
    outputs: list[Any] = []
    with contextlib.ExitStack() as undo:
        undo.enter_context(layers[0].register_forward_hook(lambda module, given, output: outputs.append(output)))
        for layer in list(layers)[1:]:
            layer.forward = lambda *args, **kwargs: outputs[0]
            undo.callback(delattr, layer, "forward")
        result = forward(torch.randn(1, 3, image_size, image_size, generator=torch.Generator().manual_seed(0)))
    return tokens_of(outputs[0]), getattr(result, "last_hidden_state", None)


def _applied_norm(model: nn.Module, layers: nn.ModuleList, raw: Tensor, returned: Any) -> nn.Module | None:
    """Each family has another name for its final LayerNorm, so it is found by what it does."""
    inside = set(layers.modules())
    for part in reversed(list(model.modules())):
        fits = type(part).__name__.endswith("Norm") and all(p.shape == raw.shape[-1:] for p in part.parameters())
        if fits and part not in inside and _same(part(raw), returned):
            return part
    return None


def _same(tokens: Tensor, other: Any) -> bool:
    return getattr(other, "shape", None) == tokens.shape and torch.allclose(tokens, other, equal_nan=True)


def _normalisation(name: str, source: str, model_type: str) -> tuple[list[float], list[float]]:
    import transformers

    described: dict[str, Any] = {}
    with contextlib.suppress(OSError):
        if model_type in VIDEO_MODELS:
            described, _ = transformers.BaseVideoProcessor.get_video_processor_dict(source)
        else:
            described, _ = transformers.ImageProcessingMixin.get_image_processor_dict(source)
    if described.get("do_normalize") is False:
        return [0.0] * 3, [1.0] * 3
    if described.get("image_mean") and described.get("image_std"):
        return described["image_mean"], described["image_std"]
    if model_type.startswith("dinov2") or model_type in VIDEO_MODELS:
        return _IMAGENET
    raise UserError(
        f"{name} has no preprocessor_config.json or processor_config.json with image_mean and image_std. "
        "Add the model's own."
    )


def _standard(model: nn.Module, config: Any) -> Standard | None:
    plain = config.model_type in _STANDARD and not getattr(config, "use_swiglu_ffn", False)
    if not plain or config.hidden_act not in _ACTIVATIONS:
        return None
    return Standard(
        next(part for part in model.modules() if isinstance(part, nn.Conv2d)),
        getattr(model, "pre_layrnorm", None),
        config.num_attention_heads,
        _ACTIVATIONS[config.hidden_act],
        functools.partial(_block_weights, quick=config.hidden_act == "quick_gelu"),
    )


def _block_weights(block: nn.Module, quick: bool) -> BlockWeights:
    """Mostly by the order of the parts, since their names differ between families and between releases."""
    norm1, norm2 = (part for part in block.modules() if isinstance(part, nn.LayerNorm))
    *inputs, project, expand, contract = (part for part in block.named_modules() if isinstance(part[1], nn.Linear))
    by_letter = {path.rpartition(".")[2][0]: affine(linear) for path, linear in inputs}
    weight, bias = map(torch.cat, zip(*(by_letter[letter] for letter in "qkv"), strict=True))
    scale1, scale2 = [scale for path, scale in block.named_parameters() if path.endswith("lambda1")] or (None, None)
    mlp = perceptron(expand[1], contract[1], scale2, quick)
    return BlockWeights(norm1, (weight, bias), affine(project[1], scale1), norm2, *mlp)
