"""How a shared model names its backbone: without the paths of its maker, and without a say in what gets loaded.

A repository's or folder's files can ask for remote code, pickles and any amount of memory. So only our own names load
unasked, and what this user has exported a model with: that is noted in their cache folder, by the weights' digest.
"""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from tmask_cache.backbones.catalogue import NAMED
from tmask_cache.errors import UserError
from tmask_cache.finetune.networks.methods import method_named
from tmask_cache.predict.model import Card
from tmask_cache.system.files import digest, replacing
from tmask_cache.system.progress import log

_PATH = re.compile(r"(^|:)[/~.]")
_LOCAL = "local:"


def backbone_of(card: Card) -> str:
    return str(card.settings["backbone"]) if _is_network(card) else card.backbone.backbone


def with_backbone(card: Card, name: str) -> Card:
    field = "settings" if _is_network(card) else "cache_identity"
    return card.model_copy(update={field: getattr(card, field) | {"backbone": name}})


def shareable(card: Card) -> Card:
    """Paths are cut to their last part, and the digest of an adapted run's footage goes.

    So do the views' names, unless the way that frames are read depends on them.
    """
    if not (card.backbone.regions or card.backbone.grey_ranges):
        card = card.model_copy(update={"train_views": [], "views": []})
    settings = {name: _pathless(value) for name, value in card.settings.items() if name != "adapted_pairs"}
    return with_backbone(card.model_copy(update={"settings": settings}), _pathless(backbone_of(card)))


def is_ours(card: Card) -> bool:
    methods = method_named(card.as_run().identity.probe).backbones if _is_network(card) else ()
    return backbone_of(card) in (*NAMED, *NAMED.values(), *methods)


def remember(card: Card) -> None:
    with suppress(OSError):  # Without the note, --backbone is asked for.
        with replacing(_note(card)) as partial:
            partial.write_bytes(os.fsencode(backbone_of(card)))
        log.info(f"Noted the backbone in {notes_folder()}, so that the file finds it on this machine.")


def trusted_backbone(card: Card, file: Path, trust_code: bool) -> str:
    name = backbone_of(card)
    if is_ours(card):
        return name
    with suppress(OSError):
        noted = os.fsdecode(_note(card).read_bytes())
        if not Path(noted).is_absolute() or Path(noted).exists():
            return noted
    if name.startswith(_LOCAL):
        raise UserError(
            f"{file} was made with a backbone from the folder {name.removeprefix(_LOCAL)!a}, which it does not hold. "
            "Copy that folder here and give it as --backbone FOLDER."
        )
    if not trust_code:
        raise UserError(
            f"{file} names the backbone {name!a}, which is none of ours and could bring code or pickles along. If you "
            "trust it, give that name as --backbone."
        )
    return name


def _is_network(card: Card) -> bool:
    return bool(card.as_run().identity.network)


def _pathless(value: Any) -> Any:
    return _LOCAL + Path(value).name if isinstance(value, str) and _PATH.search(value) else value


def _note(card: Card) -> Path:
    weights = card.settings["weights_digest"] if _is_network(card) else card.backbone.weights
    return notes_folder() / digest([weights, _pathless(backbone_of(card))])


def notes_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tmask-cache" / "backbones"
