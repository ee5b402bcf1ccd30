"""Video backbones give transformers' tokens, at any size and length."""

import json
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import tmask_cache as tc
from tests.backbones import tiny
from tmask_cache.backbones.catalogue import load_backbone
from tmask_cache.backbones.proof import prove
from tmask_cache.backbones.video_models import sinusoid_positions


def windows(count, frames, size):
    pixels = tiny.pixels(count * frames, size)
    return pixels.unflatten(0, (count, frames)), tiny.normalised(pixels).unflatten(0, (count, frames))


def encoded(encoder, pixels):
    """For each layer, as the library shapes them."""
    return [tokens.view(len(pixels), -1, tokens.shape[-1]) for tokens in tiny.patches(encoder, pixels)]


@pytest.mark.parametrize(("size", "frames"), [(32, 4), (48, 6)])
@torch.no_grad()
def test_vjepa2_has_the_grid_of_its_input(tmp_path, size, frames, device):
    native = tiny.vjepa2(tmp_path)
    (pixels, images), model = windows(3, frames, size), type(native).from_pretrained(tmp_path, crop_size=size)
    output = model(images, skip_predictor=True, output_hidden_states=True)
    expected = output.last_hidden_state, model.encoder.layernorm(output.hidden_states[1])
    for precision, tolerance in (("float32", 0.001), ("float16", 0.005)):
        encoder = tiny.encoder_of(tmp_path, (None, 1), precision, size, torch.device(device))
        assert max(map(tiny.error, encoded(encoder, pixels), expected)) < tolerance
    assert (tiny.error(native.get_vision_features(images), expected[0]) > 0.02) == (size != 32)


@pytest.mark.parametrize(
    ("class_name", "mean_pooling", "frames"),
    [("VideoMAEForPreTraining", False, 4), ("VideoMAEForVideoClassification", True, 6), ("VideoMAEModel", True, 8)],
)
@torch.no_grad()
def test_videomae_gives_the_library_s_tokens_for_any_length(tmp_path, class_name, mean_pooling, frames):
    saved = tiny.from_transformers(tmp_path, class_name, num_frames=6, use_mean_pooling=mean_pooling, **tiny.DECODER)
    pixels, images = windows(2, frames, 32)
    expected = transformers.VideoMAEModel.from_pretrained(tmp_path, num_frames=frames)(images).last_hidden_state
    expected = getattr(saved, "fc_norm", torch.nn.Identity())(expected)
    assert tiny.error(encoded(tiny.encoder_of(tmp_path), pixels)[0], expected) < 0.001


def test_videomae_takes_the_published_names_of_its_biases_and_no_file_without_them(tmp_path):
    saved = tiny.from_transformers(tmp_path, "VideoMAEModel")
    file, weights = tmp_path / "model.safetensors", load_file(tmp_path / "model.safetensors")
    published = {k.replace("query.bias", "q_bias").replace("value.bias", "v_bias"): v for k, v in weights.items()}
    save_file(published, file)
    loaded = load_backbone(str(tmp_path), 32).model.parameters()
    assert all(torch.equal(*pair) for pair in zip(loaded, saved.parameters(), strict=True))
    save_file({name: weight for name, weight in published.items() if not name.endswith("q_bias")}, file)
    with pytest.raises(tc.UserError, match="would be random"):
        load_backbone(str(tmp_path), 32)


def test_videomae_s_positions_keep_their_place_in_the_picture_at_another_size(tmp_path):
    native, tripled = (sinusoid_positions(3, 4, side, 32).view(3, side, side, 32) for side in (4, 12))
    assert torch.allclose(tripled[:, 1::3, 1::3], native, atol=1e-5)
    tiny.from_transformers(tmp_path, "VideoMAEModel")
    assert tiny.patches(tiny.encoder_of(tmp_path, size=48), windows(1, 4, 48)[0])[0].shape == (2, 36, 32)


def test_the_video_processor_says_how_to_normalise(tmp_path):
    tiny.vjepa2(tmp_path)
    (tmp_path / "video_preprocessor_config.json").write_text(
        json.dumps({"image_mean": [0.1] * 3, "image_std": [1] * 3})
    )
    assert load_backbone(str(tmp_path), 32).mean == [0.1] * 3


def test_the_proof_catches_another_order_or_grid(tmp_path):
    tiny.vjepa2(tmp_path)
    sound = load_backbone(str(tmp_path), 32)
    for spoil in (lambda frames: frames.flip(1), lambda frames: frames.mT):
        with pytest.raises(tc.UserError, match="row by row"):
            prove(replace(sound, forward=lambda frames, spoil=spoil: sound.forward(spoil(frames))), 32)
    with pytest.raises(tc.UserError, match="another grid"):
        prove(sound, 48)
