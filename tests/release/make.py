"""How `v1/` was made. It pins what users stored with commit 4688877, so it is never made again with later code.

With that commit installed, in an empty folder:  PYTHONPATH=CHECKOUT:. python make.py
"""

import os
from pathlib import Path

import h5py
import numpy as np
import torch
import transformers

import tmask_cache as tc
from tests import worlds
from tmask_cache.train import trainer

OWN_PROBE = """from torch import nn


class Mean(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.linear = nn.Linear(shape.dim, shape.classes)

    def forward(self, tokens, keep):
        return self.linear((tokens * keep[..., None]).mean((1, 2)))
"""

torch.manual_seed(0)
shape = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "mlp_ratio": 1}
transformers.Dinov2Model(transformers.Dinov2Config(**shape, image_size=56, patch_size=14)).save_pretrained("backbone")
Path("release_probe.py").write_text(OWN_PROBE)
os.environ["TMASK_WORKSPACE"] = "stored"
write_video = worlds.write_video
worlds.write_video = lambda path, frames: write_video(path, [frame // 32 * 32 for frame in frames])
world = worlds.make_world(Path.cwd(), "hf:backbone")
world.workspace.rename("stored")
cpu = tc.Compute(device="cpu")
tc.extract_tokens(tc.ExtractSettings(backbone="hf:backbone", image_size=56, frames=4, precision="float32"), None, cpu)
tc.fit_threshold(tc.ThresholdSettings(delta=0.0))


def train(**settings):
    return tc.train_probe(tc.ProbeSettings(epochs=4, batch_size=8, precision="float32", **settings), None, cpu)


runs = [train(probe=name) for name in ("linear", "attn", "self-attn", "step", "tempo", "release_probe:Mean")]
runs += [train(probe="attn", mask="random"), train(probe="step", mask="none", train_queries=8)]
calibration = tc.CalibrationSettings(epochs=3, rare_samples=20, common_samples=20, precision="float32")
tc.calibrate_run(runs[1].folder, calibration, None, cpu)
tc.export_predictions(runs[4].folder, "predictions.parquet")
tc.score_predictions("predictions.parquet", name="other")
tc.export_embeddings(runs[4].folder, "embeddings.h5", None, cpu)
with h5py.File("embeddings.h5") as file:
    assert np.isfinite(file["embeddings"]).all()
tc.calibrate_run("other", calibration.changed(head="plain"), None, cpu, embeddings="embeddings.h5")

# A run that was interrupted after its second epoch.
trainer.CHECKPOINT_SECONDS = trainer._TRAINING_PER_CHECKPOINT_TIME = 0
train_epoch = trainer.Trainer.train_epoch
trainer.Trainer.train_epoch = lambda self, *given: train_epoch(self, *given) if given[1] < 2 else os._exit(0)
train(probe="tempo", seed=1)
