"""The frozen weights of a method that adapts a vision transformer."""

from dataclasses import dataclass

from tmask_cache.backbones.backbone import grid_side
from tmask_cache.backbones.catalogue import load_backbone
from tmask_cache.backbones.text import TextSide, text_side
from tmask_cache.errors import UserError
from tmask_cache.finetune.networks.frozen import ImageWeights
from tmask_cache.finetune.networks.methods import METHODS, RANDOM, VITS
from tmask_cache.finetune.networks.stand_ins import random_image_weights, random_text_side
from tmask_cache.system.files import digest

_FAMILIES = {"open_clip": "clip", "clip_vision_model": "clip", "dinov2": "dinov2", "dinov2_with_registers": "dinov2"}


@dataclass(frozen=True)
class BackboneWeights:
    family: str
    digest: str
    image: ImageWeights
    text: TextSide | None


def backbone_weights(method: str, backbone: str, weights: str, image_size: int) -> BackboneWeights:
    if weights not in (*METHODS[method].weights, RANDOM):
        raise UserError(
            f"{method} keeps its backbone's weights, and takes no --weights {weights}. For weights of your own, give "
            "their folder, as transformers or open_clip saves it, as --backbone FOLDER."
        )
    if any(backbone in other.backbones for other in METHODS.values() if not other.frozen):
        _check_family(method, backbone, "")
    if vit := VITS.get(backbone):
        _check_family(method, backbone, vit.family)
        grid_side(backbone, vit.patch_size, image_size)
    reads_text = METHODS[method].text
    if weights == RANDOM:
        if vit is None:
            raise UserError(f"--weights random needs one of the backbones {', '.join(METHODS[method].backbones)}.")
        text = random_text_side(vit.dim) if reads_text else None
        return BackboneWeights(vit.family, RANDOM, random_image_weights(vit, image_size), text)
    loaded = load_backbone(backbone, image_size)
    text = text_side(loaded) if reads_text else None
    usable = loaded.standard and (text or not reads_text)
    family = _FAMILIES.get(loaded.architecture.split()[0], "") if usable else ""
    _check_family(method, backbone, family)
    described = [loaded.weights, loaded.architecture, loaded.mean, loaded.std, text and text.digest()]
    return BackboneWeights(family, digest(described), ImageWeights.of(loaded, image_size), text)


def _check_family(method: str, backbone: str, family: str) -> None:
    if family not in METHODS[method].defaults:
        needed = "CLIP with its text side" if METHODS[method].text else "a CLIP or DINOv2 with plain blocks"
        raise UserError(
            f"{method} cannot use the backbone {backbone}: it needs {needed}. Give --backbone "
            f"{', '.join(METHODS[method].backbones)}, or such a model's hf:ID or folder."
        )
