"""Frozen models by name."""

import shlex
from pathlib import Path

from safetensors import SafetensorError

from tmask_cache.backbones.backbone import Backbone
from tmask_cache.backbones.from_open_clip import from_open_clip
from tmask_cache.backbones.from_transformers import from_transformers
from tmask_cache.backbones.proof import prove
from tmask_cache.cache.identity import Identity
from tmask_cache.errors import UserError
from tmask_cache.system.files import user_path

_SIZES = ("small", "base", "large")
NAMED = {
    **{f"dinov2-{size}": f"hf:facebook/dinov2-{size}" for size in _SIZES},
    **{f"dinov2-{size}-reg": f"hf:facebook/dinov2-with-registers-{size}" for size in _SIZES},
    **{f"dinov3-{size}": f"hf:facebook/dinov3-vit{size[0]}16-pretrain-lvd1689m" for size in _SIZES},
    "clip-vit-b16": "open_clip:hf-hub:timm/vit_base_patch16_clip_224.openai",
    "siglip2-base": "hf:google/siglip2-base-patch16-224",
    "vjepa2-large": "hf:facebook/vjepa2-vitl-fpc64-256",
}
_LOADERS = {"hf": from_transformers, "open_clip": from_open_clip}


def load_backbone(name: str, image_size: int) -> Backbone:
    """On the CPU, and proved for images of this size."""
    source = NAMED.get(name, name)
    folder = user_path(name)
    if name not in NAMED and (folder / "open_clip_config.json").exists():
        source = f"open_clip:local-dir:{folder}"
    elif name not in NAMED and (folder / "config.json").exists():
        source = f"hf:{folder}"
    library, _, model = source.partition(":")
    if library not in _LOADERS or not model:
        raise UserError(
            f"There is no backbone {name!r}. Give one of {', '.join(NAMED)}, hf:ID, open_clip:NAME:PRETRAINED, "
            "or a folder that holds a config.json or an open_clip_config.json."
        )
    try:
        backbone = _LOADERS[library](name, model, image_size)
        prove(backbone, image_size)
    except (OSError, RuntimeError, SafetensorError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        remedy = _remedy(library, model, error)
        raise UserError(f"The backbone {name} could not be loaded: {cause}\n{remedy}") from error
    return backbone


def matching_backbone(identity: Identity, name: str | None = None) -> Backbone:
    """The model that an existing cache or run was made with, by another `name` if it has moved."""
    loaded = load_backbone(name or identity.backbone, identity.image_size)
    if loaded.identity(identity.encoding).fingerprint != identity.fingerprint:
        raise UserError(
            f"{loaded.name} does not have the weights and preprocessing that {identity.name} was made with. "
            "Give the original model as --backbone, or extract a new cache."
        )
    return loaded


def _remedy(library: str, model: str, error: BaseException) -> str:
    if Path(model.removeprefix("local-dir:")).is_absolute():
        return "Check that the folder is a whole copy of the model, with its weights and no broken links."
    repository = model.removeprefix("hf-hub:") if library == "hf" or model.startswith("hf-hub:") else None
    if _gated(error):
        page = f"https://huggingface.co/{repository}" if repository else "its page on the Hugging Face Hub"
        return (
            f"The model is gated. Accept its licence at {page}, wait until access is granted, "
            "and log in with `hf auth login` or set HF_TOKEN."
        )
    fetch = f"run `hf download {shlex.quote(repository)} --local-dir FOLDER`" if repository else "save the model"
    return (
        "Check the name and the connection, and that HF_HUB_OFFLINE is not set: the weights are downloaded once. "
        f"To stay offline, {fetch} on another machine, copy its folder here, and give that as --backbone FOLDER."
    )


def _gated(error: BaseException | None) -> bool:
    """Both libraries wrap the Hub's error in their own."""
    from huggingface_hub.errors import GatedRepoError

    return error is not None and (isinstance(error, GatedRepoError) or _gated(error.__cause__ or error.__context__))
