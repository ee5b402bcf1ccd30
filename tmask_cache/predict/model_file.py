"""A model as one safetensors file. It may come from anyone, so nothing in it is believed or run unchecked."""

import warnings
from pathlib import Path
from typing import Annotated

import torch
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError
from safetensors import SafetensorError

from tmask_cache.cache.identity import Identity
from tmask_cache.errors import DamagedFile, UserError, some
from tmask_cache.predict.backbone_names import shareable
from tmask_cache.predict.model import Card, Predictor
from tmask_cache.settings import MAX_FRAMES
from tmask_cache.system.files import check_version
from tmask_cache.system.tensors import load_tensors, read_note, save_tensors
from tmask_cache.tmask.rules import resolve_options, supplied

FORMAT_VERSION = 1
SUFFIX = ".safetensors"
_MOST_TOKEN_VALUES = 2**30
_Name = Annotated[str, Field(pattern=r"^[^\x00-\x1f]+$", max_length=4096)]
_Seconds = Annotated[float, Field(ge=1e-6, le=1e7)]


class _Limits(BaseModel):
    """The fields of a card, and of its backbone, that size something or are shown."""

    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)

    name: _Name
    backbone: _Name
    classes: list[_Name] = Field(min_length=1, max_length=2**16)
    dim: int = Field(ge=1, le=2**13)
    patches: int = Field(ge=1)
    tubelet: int = Field(default=1, ge=1, le=MAX_FRAMES)
    tau: float | None
    token_rms: float | None = Field(gt=0)
    temperature: float | None = Field(gt=0)
    clip_seconds: _Seconds | None
    clip_range: tuple[_Seconds, _Seconds] | None
    typical_embedding: list[float]
    mask_seed: int = Field(ge=0, lt=2**32)


def write_model_file(path: Path, predictor: Predictor) -> None:
    card = shareable(predictor.card)
    try:
        _check_card(card)
    except ValueError as error:
        raise UserError(
            f"{card.name} is past a model file's limits: {_cause(error)}. Share its run's folder."
        ) from None
    save_tensors(path, predictor.weights, model_format=FORMAT_VERSION, card=card.model_dump(mode="json"))


def is_model_file(path: Path) -> bool:
    return read_note(path, "model_format") == FORMAT_VERSION


def read_model_file(path: Path, trust_code: bool) -> Predictor:
    if not path.is_file():
        raise UserError(f"There is no file {path}. Give a run, or a file that `tmask-cache export model` wrote.")
    remedy = "Copy it again, or write it with `tmask-cache export model RUN --out FILE.safetensors`."
    try:
        check_version(path, read_note(path, "model_format"), FORMAT_VERSION)
    except (SafetensorError, ValueError, LookupError, TypeError, RecursionError) as error:
        found = "is not a whole safetensors file" if isinstance(error, SafetensorError) else "holds other tensors"
        raise UserError(f"{path} {found}; expected a model of tmask-cache. {remedy}") from None
    try:
        weights, (described,) = load_tensors(path, "pt", "card")
        predictor = Predictor(Card.model_validate(described), weights)
        _check_card(predictor.card)
        if not (code := _named_code(predictor.card)):
            _check_weights(predictor)
    except (UserError, ValueError, LookupError, TypeError, RuntimeError, AssertionError) as error:
        raise DamagedFile(f"{path} is damaged, or another version wrote it: {_cause(error)}. {remedy}") from None
    if code and not trust_code:
        raise UserError(
            f"{path} needs code that it does not hold: {some(map(ascii, code))}. Importing that runs it. If you trust "
            "the file, put the module on PYTHONPATH and add --trust-code."
        )
    return predictor


def _named_code(card: Card) -> list[str]:
    identity = card.as_run().identity
    return [name for name in (identity.probe, identity.mask) if ":" in name]


def _check_card(card: Card) -> None:
    backbone = TypeAdapter(Identity).validate_python(card.cache_identity)
    _Limits.model_validate(card.model_dump() | card.cache_identity)
    if card.backbone != backbone or not backbone.encoding or len(set(card.classes)) < len(card.classes):
        raise ValueError("its backbone or classes are not described as ours are")
    if (values := card.sampling.frames * backbone.patches * backbone.dim) > _MOST_TOKEN_VALUES:
        raise ValueError(f"a clip would have {values:,} values, and the most is {_MOST_TOKEN_VALUES:,}")
    network = card.as_run().identity.network
    whole = {"version", "weights", "weights_digest"} <= network.keys() and bool(card.settings.get("backbone"))
    if bool(network) != backbone.is_pixels or (network and not whole):
        raise ValueError("it describes a network in part")
    if card.clip_range and card.clip_range[0] > card.clip_range[1]:
        raise ValueError("its shortest clip is longer than its longest")


def _check_weights(predictor: Predictor) -> None:
    """A probe is first built without memory, so that only sizes which the tensors bear out are ever allocated."""
    identity, nowhere = predictor.card.as_run().identity, torch.device("meta")
    resolve_options(identity.mask, identity.mask_option)
    if predictor.card.tau is None and "tau" in supplied(identity.mask, identity.mask_option):
        raise ValueError("its mask has no threshold")
    if not identity.network:  # A network's size follows from its method and backbone.
        with nowhere, warnings.catch_warnings(action="ignore"):
            predictor.model(nowhere)


def _cause(error: BaseException) -> str:
    if isinstance(error, ValidationError):
        problem = error.errors()[0]
        return f"{'.'.join(map(str, problem['loc']))[:80]!r}: {problem['msg']}"
    inner = error.__cause__ if isinstance(error, UserError) and error.__cause__ else error
    cause = f"it lacks {inner}" if isinstance(inner, KeyError) else " ".join(str(inner).split())
    return cause[:300].partition(". ")[0].rstrip(".")
