"""A whole sweep in the device's usual precision, against the textbook probes under PyTorch's own optimiser."""

import csv

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import tmask_cache as tc
from tmask_cache.bench import textbook
from tmask_cache.bench.synthetic import TAU, token_workspace
from tmask_cache.cache.quantise import dequantise
from tmask_cache.data.batches import ClipSource
from tmask_cache.data.clips import CachedClips
from tmask_cache.probes.catalogue import build_probe
from tmask_cache.runs.predictions import vectors
from tmask_cache.settings import DataSettings
from tmask_cache.train.loading import load_probe, run_shape
from tmask_cache.train.optimiser import schedule

EPOCHS, BATCH = 2, 32


def windows_of(data, clips, starts, device):
    """float32 tokens, and each frame's CLS token."""
    rows = clips.rows[0, starts[:, None] + np.arange(16)]
    tokens, scale, pooled = (
        torch.from_numpy(data.cache.read(name, rows.ravel())).to(device).unflatten(0, rows.shape)
        for name in ("tokens", "scale", "pooled")
    )
    return dequantise(tokens, scale), pooled[:, :, 0].float()


def plain_logits(run, probe, tokens, cls):
    form = getattr(textbook, f"textbook_{run.identity.probe.replace('-', '_')}")
    if run.identity.probe == "linear":
        return form(probe, tokens, cls)
    return form(probe, tokens, run.tau and textbook.textbook_mask(tokens, run.tau))


def plain_training(run, data, updates, device):
    """The trained probe, and each epoch's mean loss."""
    probe, losses = build_probe(run.identity.probe, run_shape(run)).to(device), []
    optimiser = torch.optim.AdamW(
        {"params": weight, "weight_decay": 0.05 * (weight.ndim > 1 and name.endswith("weight"))}
        for name, weight in probe.named_parameters()
    )
    for number, (labels, tokens, cls) in enumerate(updates):
        for piece in torch.arange(len(labels)).split(8):
            logits = plain_logits(run, probe, tokens[piece], cls[piece])
            losses.append(F.cross_entropy(logits, labels[piece], reduction="none"))
            (losses[-1].sum() / len(labels)).backward()
        for group in optimiser.param_groups:
            group["lr"] = run.identity.lr * schedule(number, len(updates))
        optimiser.step()
        optimiser.zero_grad()
    return probe, torch.cat(losses).view(EPOCHS, -1).mean(1).tolist()


@pytest.mark.parametrize(
    ("device", "precision", "patches", "dim"),
    [
        ("cpu", "bfloat16", 4, 64),
        pytest.param("cuda", "auto", 256, 768, marks=pytest.mark.gpu, id="dinov2"),
        pytest.param("cuda", "auto", 196, 768, marks=pytest.mark.gpu, id="clip"),
    ],
)
def test_a_sweep_learns_and_scores_as_the_textbook_does(device, precision, patches, dim, tmp_path, caplog):
    caplog.set_level("INFO", "tmask_cache")
    workspace = token_workspace(tmp_path, {"front": {"train": 35, "val": 3, "test": 5}}, patches, dim)
    base = {"epochs": EPOCHS, "batch_size": BATCH, "precision": precision, "tau": TAU, "lr": 1e-4}
    grids = [
        {"probe": ["linear", "attn", "tempo"], "lr": [1e-4, 5e-5]},
        {"probe": ["attn", "tempo", "step", "self-attn"], "mask": ["tmask", "none"]},
    ]
    swept = tc.run_sweep({"base": base, "grid": grids}, workspace.root, tc.Compute(device=device))
    assert len(swept.runs) == 12 and "ran out of memory" not in caplog.text
    assert "is not used here" not in caplog.text or torch.cuda.get_device_capability() < (8, 0)

    data = CachedClips(workspace, DataSettings())
    train, val = data.train.clips, data.val.clips
    labels = torch.from_numpy(data.labels(train)).to(device)
    updates = [
        (labels[windows.clips], *windows_of(data, train, windows.starts, device))
        for epoch in range(EPOCHS)
        for windows in ClipSource(train, device).epoch(0, epoch).split(BATCH)
    ]
    scored = windows_of(data, val, val.pools.test_windows().ravel(), device)
    for run in map(tc.load_run, swept.runs):
        probe, losses = plain_training(run, data, updates, device)
        with (run.folder / "curve.csv").open() as file:
            assert [float(row["train_loss"]) for row in csv.DictReader(file)] == pytest.approx(losses, rel=0.03)

        # In evaluation mode, nn.MultiheadAttention would hold the whole attention matrix.
        trained = load_probe(run, torch.device(device)).probe.train()
        with torch.no_grad():
            fresh = build_probe(run.identity.probe, run_shape(run)).to(device)
            start, ours, plain = (torch.nn.utils.parameters_to_vector(p.parameters()) for p in (fresh, trained, probe))
            expected = plain_logits(run, trained, *scored).unflatten(0, (len(val), -1)).mean(1).cpu().numpy()
        # Adam moves a weight whose gradient is only rounding noise as far as any other.
        assert F.cosine_similarity(ours - start, plain - start, 0) > 0.9, run.name
        saved = vectors(run.predictions(), "logits")[: len(val)]
        assert np.linalg.norm(saved - expected) < 0.05 * np.linalg.norm(expected), run.name
