"""`zero-shot`: CLIP's text side scores the cached CLS tokens, and that is saved as a run."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from tmask_cache.backbones.catalogue import load_backbone
from tmask_cache.backbones.text import TextSide, text_side
from tmask_cache.cache.identity import Identity
from tmask_cache.commands.zero_shot_prompts import class_prompts
from tmask_cache.commands.zero_shot_settings import ZeroShotSettings
from tmask_cache.data.clips import CachedClips
from tmask_cache.errors import UserError
from tmask_cache.finetune.networks.text import TextTower
from tmask_cache.manifest.clips import distinct
from tmask_cache.manifest.store import load_manifest
from tmask_cache.runs.identity import ZERO_SHOT, RunIdentity
from tmask_cache.runs.record import WEIGHTS, Run
from tmask_cache.settings import Compute
from tmask_cache.system.command_line import command_line
from tmask_cache.system.files import PathLike, digest, user_path
from tmask_cache.system.hardware import choose_device
from tmask_cache.system.memory import Budget
from tmask_cache.system.tensors import save_tensors
from tmask_cache.train.cache_plan import unscored_run
from tmask_cache.train.loading import load_probe
from tmask_cache.train.scoring import Trained, score_runs
from tmask_cache.workspace import Workspace

_TEXTS_AT_ONCE = 256


def score_zero_shot(
    settings: ZeroShotSettings | None = None, workspace: PathLike | None = None, compute: Compute | None = None
) -> Run:
    """Score every view by class names or prompts. The classes are those of the training clips; nothing is trained."""
    settings, workspace, compute = settings or ZeroShotSettings(), Workspace(workspace), compute or Compute()
    manifest, device = load_manifest(workspace), choose_device(compute.device)
    if not (settings.train_view or manifest.default_train_view):
        settings = settings.changed(train_view="all")
    data = CachedClips(workspace, settings, manifest)
    data.cache.require_tokens()
    if not len((test := data.scored("test", settings.test_view)).clips):
        raise UserError("There are no extracted test clips to score. `tmask-cache info` shows what is missing.")
    path = settings.prompts and user_path(settings.prompts)
    prompts = class_prompts(path, data.classes, distinct(data.clips()["label"]))
    side = _text_side_of(data.cache.identity)
    weights = {"project.weight": side.image_projection, "classifier.weight": _class_vectors(side, prompts, device)}

    identity = RunIdentity(**data.settings.model_dump()).changed(
        kind=ZERO_SHOT,
        probe=ZERO_SHOT,
        mask="none",
        seed=0,
        precision="float32",
        probe_option={"prompts": f"{path.stem} {digest(prompts)[:8]}"} if path else {},
        test_view=manifest.view_names(settings.test_view) if settings.test_view else (),
        cache_fingerprint=data.cache.identity.fingerprint,
    )
    folder = workspace.runs / identity.probe_name(data.training_digest, None, digest([prompts, side.digest()]))
    save_tensors(folder / WEIGHTS, weights)
    run = unscored_run(data, folder=folder, kind=ZERO_SHOT, settings=identity.recorded(), parameters=0).save(
        written=[WEIGHTS]
    )
    trained = Trained(run, load_probe(run, device), data)
    return score_runs([trained], test, Budget.measure(device, compute.memory_gb))[0]


def _text_side_of(cache: Identity) -> TextSide:
    backbone = load_backbone(cache.backbone, cache.image_size)
    if (side := text_side(backbone)) is None:
        raise UserError(
            f"{cache.backbone} has no text side that matches its CLS tokens. Run "
            f"`{command_line('extract', backbone='clip-vit-b16')}`, and give --backbone clip-vit-b16."
        )
    if cache.early_block:
        command = command_line("extract", backbone=cache.backbone, image_size=cache.image_size)
        raise UserError(
            f"The cache {cache.name} holds layer {cache.early_block}, and text can be compared with the last layer "
            f"alone. Leave out --layer, after running `{command}` if need be."
        )
    if backbone.weights != cache.weights:
        raise UserError(f"{cache.backbone} no longer has the weights that {cache.name} was made with. Extract again.")
    return side


@torch.no_grad()
def _class_vectors(side: TextSide, prompts: Sequence[Sequence[str]], device: torch.device) -> Tensor:
    """The mean direction of each class's prompts, at the length that turns cosines into logits."""
    texts = [text for some in prompts for text in some]
    pieces = (texts[start : start + _TEXTS_AT_ONCE] for start in range(0, len(texts), _TEXTS_AT_ONCE))
    vectors = F.normalize(torch.cat([TextTower(side, piece).to(device)().cpu() for piece in pieces]))
    return side.scale * F.normalize(torch.stack([some.mean(0) for some in vectors.split(list(map(len, prompts)))]))
