"""Each family of models gives its library's tokens through the final LayerNorm, or is refused with the cause."""

import json
import sys
from dataclasses import replace
from operator import attrgetter

import pytest
import torch

import tmask_cache as tc
from tests.backbones import tiny
from tmask_cache.backbones.catalogue import load_backbone
from tmask_cache.backbones.proof import prove
from tmask_cache.cache.settings import Encoding
from tmask_cache.extract.settings import ExtractSettings
from tmask_cache.extract.target import find_targets
from tmask_cache.system.hardware import CLUSTER_GPU
from tmask_cache.workspace import Workspace

TOWER = "vision_model.post_layernorm"
# The class, its settings, its final LayerNorm, and whether version 0.1 cached the right tokens.
FAMILIES = {
    "dinov2": ("Dinov2Model", {}, "layernorm", True),
    "dinov2 without qkv bias": ("Dinov2Model", {"qkv_bias": False}, "layernorm", True),
    "dinov2 giant": ("Dinov2Model", {"use_swiglu_ffn": True}, "layernorm", True),
    "registers": ("Dinov2WithRegistersModel", {"num_register_tokens": 4}, "layernorm", True),
    "dinov3": ("DINOv3ViTModel", {"num_register_tokens": 4}, "norm", True),
    "vit": ("ViTForImageClassification", {}, "vit.layernorm", True),
    "clip": ("CLIPModel", {}, TOWER, True),
    "siglip": ("SiglipModel", {}, TOWER, True),
    "aimv2": ("Aimv2VisionModel", {}, "rms_norm", True),
    "beit with cls": ("BeitModel", {"use_mean_pooling": False, "use_relative_position_bias": True}, "layernorm", True),
    "beit": ("BeitModel", {"use_relative_position_bias": True}, "pooler.layernorm", False),
    "data2vec": ("Data2VecVisionForImageClassification", {}, "data2vec_vision.pooler.layernorm", False),
    "metaclip 2": ("MetaClip2Model", {}, TOWER, False),
    "chinese clip": ("ChineseCLIPModel", {}, TOWER, False),
    "altclip": ("AltCLIPModel", {}, TOWER, False),
    "mlcd": ("MLCDVisionModel", {}, "post_layernorm", False),
}


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_a_family_gives_normalised_patches_of_any_layer(tmp_path, family, notes):
    class_name, settings, norm, right_before = FAMILIES[family]
    model, pixels = tiny.from_transformers(tmp_path, class_name, **settings), tiny.pixels(2)
    tower = getattr(model, "vision_model", model)
    states = tower(pixel_values=tiny.normalised(pixels), output_hidden_states=True).hidden_states
    for precision, tolerance in (("float32", 0.001), ("float16", 0.005)):
        encoder = tiny.encoder_of(tmp_path, (3, 1), precision)
        for layer, found in zip((3, 1), tiny.patches(encoder, pixels), strict=True):
            assert tiny.error(found, attrgetter(norm)(model)(states[layer])[:, -16:]) < tolerance
    assert not notes.text

    keys = ("model_type", "num_attention_heads", "hidden_act", "layer_norm_eps")
    released = " ".join(str(getattr(tower.config, key, "")) for key in keys)
    assert (encoder.identity.architecture == released) == right_before


@pytest.mark.parametrize("mask_ratio", [0.0, 0.75])
@torch.no_grad()
def test_a_masked_autoencoder_gives_all_its_patches_in_order(tmp_path, mask_ratio):
    model, pixels = tiny.from_transformers(tmp_path, "ViTMAEModel", mask_ratio=mask_ratio), tiny.pixels(2)
    model.config.mask_ratio = 0.0
    shuffled = model(tiny.normalised(pixels))
    expected = shuffled.last_hidden_state[:, 1:].take_along_dim(shuffled.ids_restore[..., None], 1)
    encoder = tiny.encoder_of(tmp_path)
    assert tiny.error(tiny.patches(encoder, pixels)[0], expected) < 0.001
    assert encoder.identity.architecture.endswith("unshuffled")


@pytest.mark.parametrize(
    "settings", [{}, {"quick_gelu": True}, {"ls_init_value": 0.1, "no_ln_pre": True}, {"qk_norm": True}], ids=str
)
@torch.no_grad()
def test_open_clip_gives_normalised_patches_of_any_layer(tmp_path, settings, notes):
    model, pixels = tiny.from_open_clip(tmp_path, **settings), tiny.pixels(2)
    states = model.forward_intermediates(tiny.normalised(pixels), normalize_intermediates=True, output_fmt="NLC")
    found = tiny.patches(tiny.encoder_of(tmp_path, (1, 2, 3)), pixels)
    assert tiny.error(torch.stack(found), torch.stack(states["image_intermediates"])) < 0.001
    assert not notes.text


@pytest.mark.parametrize(
    ("class_name", "settings", "size", "message"),
    [
        ("Siglip2Model", {}, 32, "NaFlex.*siglip2-base"),
        ("XCLIPModel", {}, 32, "several frames at once"),
        ("Aimv2VisionModel", {}, 48, "made for --image-size 32"),
        ("Data2VecVisionModel", {}, 32, "lack pooler.layernorm"),
        ("YolosModel", {"image_size": [32, 32]}, 32, "row by row"),
        ("Dinov2Model", {}, 30, "Try --image-size 32"),
    ],
)
def test_other_models_are_refused_when_they_load(tmp_path, class_name, settings, size, message):
    tiny.from_transformers(tmp_path, class_name, **settings)
    with pytest.raises(tc.UserError, match=message):
        load_backbone(str(tmp_path), size)


def test_a_refusal_leaves_no_cache(fresh_world, tmp_path):
    tiny.from_transformers(tmp_path / "model", "Aimv2VisionModel")
    with pytest.raises(tc.UserError, match="cannot encode"):
        fresh_world.extract(backbone=str(tmp_path / "model"))
    assert not list(fresh_world.workspace.glob("caches/*"))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda images: images.mT, "row by row"),
        (lambda images: images.flip(-1), "row by row"),
        (lambda images: images + 0.01 * torch.randn(1, 3, 32, 32), "other tokens the second time"),
        (lambda images: images - images.mean(0), "other tokens the second time"),
        (lambda images: images[..., :16], "tokens of shape"),
    ],
)
def test_the_proof_catches(tmp_path, spoil, message):
    tiny.from_transformers(tmp_path, "Dinov2Model")
    sound = load_backbone(str(tmp_path), 32)
    with pytest.raises(tc.UserError, match=message):
        prove(replace(sound, forward=lambda images: sound.forward(spoil(images))), 32)


def test_a_layer_past_the_depth_is_refused(backbone):
    with pytest.raises(tc.UserError, match="no layer 2"):
        load_backbone(backbone, 28).identity(Encoding(layer=2, precision="float32"))


@pytest.mark.parametrize(("settings", "mean"), [({}, tiny.MEAN), ({"do_normalize": False}, [0, 0, 0])])
def test_normalisation_is_read_from_a_whole_processors_file(tmp_path, settings, mean):
    tiny.from_transformers(tmp_path, "CLIPModel")
    described = json.loads((tmp_path / "preprocessor_config.json").read_text()) | settings
    (tmp_path / "preprocessor_config.json").unlink()
    with pytest.raises(tc.UserError, match="image_mean"):
        load_backbone(str(tmp_path), 32)
    (tmp_path / "processor_config.json").write_text(json.dumps({"image_processor": described}))
    assert load_backbone(str(tmp_path), 32).mean == mean


def test_a_gated_model_asks_for_the_licence_and_a_login(monkeypatch, tmp_path):
    from huggingface_hub import constants, get_session

    httpx = sys.modules[type(get_session()).__module__.partition(".")[0]]  # Its releases use different packages.

    def gated(transport, request):
        return httpx.Response(401, headers={"X-Error-Code": "GatedRepo"}, request=request)

    monkeypatch.setattr(httpx.Client, "_send_single_request", gated)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(tc.UserError, match=r"licence at \S+/facebook/dinov3-vitb16-pretrain-lvd1689m,.*hf auth login"):
        load_backbone("dinov3-base", 224)


@pytest.mark.parametrize("given", [{}, {"precision": "auto"}])
@pytest.mark.parametrize(
    ("family", "on_gpus"), [("DINOv3ViTModel", ["bfloat16", "float32"]), ("ViTModel", ["float16", "float16"])]
)
def test_a_gpu_never_takes_float16_for_dinov3_unasked(tmp_path, family, on_gpus, given):
    tiny.from_transformers(tmp_path / "model", family)
    settings = ExtractSettings(backbone=str(tmp_path / "model"), image_size=tiny.SIZE, **given)
    for device, expected in zip((CLUSTER_GPU, torch.device("mps")), on_gpus, strict=True):
        (target,), _ = find_targets(Workspace(tmp_path), settings, device)
        assert target.layout.identity.precision == expected
