"""`paper --baselines`: the adapters and fine-tuned networks of Table V, and what they cost."""

from collections.abc import Sequence

import torch

from tmask_cache.cache.choice import backbone_name
from tmask_cache.cache.settings import PIXELS
from tmask_cache.commands.paper_settings import StudySettings
from tmask_cache.data.selection import Selection
from tmask_cache.errors import UserError
from tmask_cache.extract.job import Extracted
from tmask_cache.extract.settings import ExtractSettings
from tmask_cache.extract.target import find_targets
from tmask_cache.finetune.networks.catalogue import check_network
from tmask_cache.finetune.networks.methods import METHODS, forward_flops, method_named, training_flops
from tmask_cache.finetune.settings import FinetuneSettings
from tmask_cache.manifest.store import load_manifest
from tmask_cache.settings import TEST_WINDOWS, Compute, ProbeSettings
from tmask_cache.sweep.job import SweepRun, run_sweep
from tmask_cache.system.progress import log
from tmask_cache.system.records import result
from tmask_cache.workspace import Workspace


@result
class NetworkCost:
    method: str
    backbone: str
    runs: int
    flops: float | None
    """Of training and scoring those runs, without checkpointing. None for a backbone that is not known by name."""


@result
class Cost:
    """Of what is still to do."""

    pixel_bytes: int
    flops: float | None
    networks: list[NetworkCost]


class Baselines:
    """Making one checks every network's weights, before the hours of extraction. A dry run does not."""

    def __init__(self, settings: StudySettings, encoding: ExtractSettings, workspace: Workspace, dry_run: bool) -> None:
        (self._pixels,), _ = find_targets(workspace, encoding.changed(backbone=PIXELS, layer=None), torch.device("cpu"))
        self._workspace, self._dry_run, self._networks = workspace, dry_run, _chosen(settings)
        self._shape = self._pixels.sampling.frames, self._pixels.layout.identity.image_size
        self._pixel_bytes, self._costs = 0, [list[float | None]() for _ in self._networks]
        for network in () if dry_run else self._networks:
            try:
                check_network(network.method, network.backbone, network.weights, *self._shape)
            except UserError as error:
                raise UserError(_for_paper(error, network.method)) from error

    def run(
        self,
        on_split: ProbeSettings,
        done: list[Extracted],
        compute: Compute | None,
        seeds: Sequence[int],
        tensorboard: bool,
    ) -> list[SweepRun]:
        """On one split, whose pixels are the last cache of each extraction in `done`."""
        cache = done[0].caches[-1]
        shared = {name: value for name, value in on_split.given().items() if name not in FinetuneSettings.refused}
        overrides = ProbeSettings(**shared, cache=str(cache))

        def sweep(networks: list[FinetuneSettings]) -> list[SweepRun]:
            pipeline = {"grid": [network.given() for network in networks]}
            how = {"overrides": overrides, "seeds": seeds, "dry_run": self._dry_run, "tensorboard": tensorboard}
            return run_sweep(pipeline, self._workspace, compute, **how).runs  # type: ignore[arg-type]

        if not self._dry_run:
            return sweep(self._networks)
        lacking = [part.frames_needed for part in done if cache in part.unfilled]
        self._pixel_bytes += sum(lacking) * self._pixels.layout.frame_bytes
        listed = []
        for network, costs in zip(self._networks, self._costs, strict=True):
            planned = [network.changed(**shared, seed=seed).as_planned().recorded() for seed in seeds or [0]]
            runs = [SweepRun(settings, "needs extraction" if lacking else "to train") for settings in planned]
            # Naming a run takes its starting weights, and they need no download only to learn that there is none.
            begun = not lacking and any(self._workspace.runs.glob(f"{network.method}-*"))
            try:
                runs = sweep([network]) if begun else runs
            except UserError as error:
                log.info(_for_paper(error, network.method))
            costs += [self._flops(network, on_split)] * sum(run.status != "reused" for run in runs)
            listed += runs
        return listed

    @property
    def cost(self) -> Cost:
        networks = [
            NetworkCost(network.method, str(network.backbone), len(costs), _total(costs))
            for network, costs in zip(self._networks, self._costs, strict=True)
        ]
        return Cost(self._pixel_bytes, _total([network.flops for network in networks]), networks)

    def _flops(self, network: FinetuneSettings, s: ProbeSettings) -> float | None:
        model = network.method, str(network.backbone), *self._shape
        forward, step = forward_flops(*model), training_flops(*model)
        if forward is None or step is None:
            return None
        clips = Selection(load_manifest(self._workspace), s.task, s.split, s.train_view)
        train, val = (len(clips.clips(clips.train_views, [part])) for part in ("train", "val"))
        scored = val + len(clips.clips(clips.scored_views(), ["test"]))
        windows = TEST_WINDOWS if self._pixels.sampling.sampling == "window" else 1
        return s.epochs * (train * step + val * forward) + windows * scored * forward


def _chosen(settings: StudySettings) -> list[FinetuneSettings]:
    weights, networks = {}, []
    for typed in settings.weights:
        method, _, file = typed.partition("=")
        if method not in METHODS or not file or method in weights:
            raise UserError(f"--weights {typed} is repeated or is not METHOD=FILE. The methods: {', '.join(METHODS)}.")
        weights[method] = file
    for typed in dict.fromkeys(settings.method or METHODS):
        method, _, backbone = typed.partition("=")
        described = method_named(method)
        if settings.method or described.weights or method in weights:
            backbone = backbone_name(backbone) if backbone else described.backbones[0]
            networks.append(FinetuneSettings(method=method, backbone=backbone, weights=weights.get(method)))
        else:
            log.info(f"{described.title} has no weights to download, so it stays quoted. Give --weights {method}=FILE.")
    if idle := weights.keys() - {network.method for network in networks}:
        raise UserError(f"--weights names {idle.pop()}, which --method leaves out. Add it there, or drop its weights.")
    return networks


def _for_paper(error: UserError, method: str) -> str:
    return (
        f"{error}\nIn `paper`, its weights are --weights {method}=FILE, its backbone is --method {method}=BACKBONE, "
        "and naming only other methods with --method leaves it out."
    )


def _total(flops: Sequence[float | None]) -> float | None:
    return None if None in flops else sum(filter(None, flops))
