"""What can be checked of the encoder's GPU path without a GPU."""

from dataclasses import replace

import pytest
import torch

import tmask_cache as tc
from tests.backbones import tiny
from tests.train.test_accelerator import OneDevice
from tmask_cache.backbones import forward
from tmask_cache.extract import encoder
from tmask_cache.extract.encoder import Encoder
from tmask_cache.system.fast_path import FastPath

META = torch.device("meta")


@pytest.mark.parametrize("fused", [True, False])
def test_encoding_stays_on_its_device_and_never_waits_for_it(world, monkeypatch, fused):
    """The meta device holds no values, so any wait for one raises."""
    monkeypatch.setitem(encoder._TOKENS_PER_BATCH, "meta", 64)
    monkeypatch.setattr(FastPath, "usable", lambda path, agrees: fused)
    cache = tc.open_cache(world.cache)
    half = Encoder.matching(replace(cache.identity, precision="float16"), META)
    pixels = tiny.pixels(3, cache.identity.image_size).to(META)
    with OneDevice():
        (arrays,) = half._encode(pixels)
    assert {name: (rows.device, rows.shape) for name, rows in arrays.items()} == {
        name: (META, (3, *array.row_shape)) for name, array in cache.layout.arrays.items()
    }


def test_the_batch_shrinks_for_mps_running_out_of_memory_but_not_for_other_errors(backbone, monkeypatch):
    pixels, call, cause = tiny.pixels(30, 28), forward.Forward.__call__, "MPS backend out of memory"
    (expected,) = tiny.patches(tiny.encoder_of(backbone, size=28), pixels)

    def tight(self, images):
        if len(images) > 8:
            raise RuntimeError(cause)
        return call(self, images)

    monkeypatch.setattr(forward.Forward, "__call__", tight)
    assert tiny.error(tiny.patches(tiny.encoder_of(backbone, size=28), pixels)[0], expected) < 0.001
    cause = "something else"
    with pytest.raises(RuntimeError, match=cause):
        tiny.patches(tiny.encoder_of(backbone, size=28), pixels)


@pytest.mark.parametrize("choice", ["ieee", "tf32"])
def test_a_callers_choice_of_convolution_precision_is_borne_and_kept(tmp_path, choice):
    tiny.from_transformers(tmp_path, "DINOv3ViTModel")
    settings = torch.backends.cudnn.conv
    before, settings.fp32_precision = settings.fp32_precision, choice
    try:
        assert tiny.patches(tiny.encoder_of(tmp_path, precision="float16"), tiny.pixels(1))[0].isfinite().all()
        assert settings.fp32_precision == choice
    finally:
        settings.fp32_precision = before
