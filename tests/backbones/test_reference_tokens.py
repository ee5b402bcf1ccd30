"""Cached tokens against a direct float32 pass of the reference library. The real weights are downloaded once."""

import functools

import av
import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_sample_image

import tmask_cache as tc
from tests import worlds
from tmask_cache.backbones.catalogue import load_backbone
from tmask_cache.cache.settings import Encoding

FRAMES = 4


@pytest.fixture(scope="module")
def footage(tmp_path_factory):
    """A flower that crosses a still photograph, with sensor noise."""
    folder, random = tmp_path_factory.mktemp("footage"), np.random.default_rng(0)
    scene, flower = (Image.fromarray(load_sample_image(name)) for name in ("china.jpg", "flower.jpg"))
    frames = []
    for step in range(FRAMES):
        frame = scene.resize((224, 224))
        frame.paste(flower.resize((60, 60)), (20 + 12 * step, 120))
        frames.append((np.asarray(frame) + random.normal(0, 3, (224, 224, 3))).clip(0, 255).astype(np.uint8))
    worlds.write_video(folder / "a.mp4", frames)
    (folder / "clips.csv").write_text("video,label,part\na.mp4,flower,train\n")
    return folder


def decoded(path):
    with av.open(str(path)) as container:
        return [frame.to_image() for frame in container.decode(video=0)]


@functools.cache
@torch.no_grad()
def reference(backbone, video):
    """[frames, 1 + patches, dim], from the library's own preprocessing and model."""
    if backbone == "clip-vit-b16":
        import open_clip

        model, _, preprocess = open_clip.create_model_and_transforms("hf-hub:timm/vit_base_patch16_clip_224.openai")
        seen = []
        model.visual.ln_post.register_forward_hook(lambda module, given, output: seen.append(output))
        model.eval().encode_image(torch.stack([preprocess(image) for image in decoded(video)]))
        return seen[0]
    import transformers

    processor = transformers.AutoImageProcessor.from_pretrained(
        "facebook/dinov2-small", do_resize=False, do_center_crop=False
    )
    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    return model(**processor(decoded(video), return_tensors="pt")).last_hidden_state


def cached(footage, workspace, device, **settings):
    tc.import_csv(footage / "clips.csv", workspace)
    done = tc.extract_tokens(
        tc.ExtractSettings(sampling="spread", frames=FRAMES, **settings), workspace, tc.Compute(device=device)
    )
    cache = tc.open_cache(done.cache)
    return (torch.from_numpy(read("a.mp4", range(FRAMES))) for read in (cache.tokens, cache.pooled))


def error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("name", ["dinov2-small", "clip-vit-b16"])
@pytest.mark.parametrize(
    ("settings", "tolerance"), [({"precision": "float32", "storage": "float16"}, 0.001), ({}, 0.035)]
)
def test_cached_tokens_match_the_library(footage, tmp_path, device, name, settings, tolerance):
    tokens, pooled = cached(footage, tmp_path, device, backbone=name, **settings)
    expected = reference(name, footage / "a.mp4")
    assert error(tokens, expected[:, 1:]) < tolerance
    assert error(pooled[:, 0], expected[:, 0]) < tolerance
    ours, theirs = ((x[1:] - x[:-1]).abs().mean(-1) for x in (tokens, expected[:, 1:]))
    tau = tc.distance_mode(theirs) + 0.1
    assert 0.1 < (theirs < tau).float().mean() < 0.95
    assert ((ours < tau) == (theirs < tau)).float().mean() >= 0.98


def test_clip_runs_with_quick_gelu():
    assert load_backbone("clip-vit-b16", 224).architecture.endswith("QuickGELU")


def tiny_model(kind, folder):
    import transformers

    if kind == "registers":
        return worlds.tiny_backbone(folder, registers=4), lambda model, images: model(images).last_hidden_state[:, 5:]
    shape = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    shape |= {"image_size": 224, "patch_size": 14}
    transformers.ViTImageProcessor(image_mean=[0.485, 0.456, 0.406], image_std=[0.229, 0.224, 0.225]).save_pretrained(
        folder
    )
    if kind == "vit":
        transformers.ViTForImageClassification(transformers.ViTConfig(**shape)).save_pretrained(folder)
        return folder, lambda model, images: model(images).last_hidden_state[:, 1:]
    text = {key: value for key, value in shape.items() if not key.endswith(("image_size", "patch_size"))}
    transformers.CLIPModel(transformers.CLIPConfig(text_config=text, vision_config=shape)).save_pretrained(folder)
    return folder, lambda m, images: m.vision_model.post_layernorm(m.vision_model(images).last_hidden_state)[:, 1:]


@pytest.mark.parametrize("kind", ["registers", "vit", "clip"])
@torch.no_grad()
def test_other_transformers_give_their_patches_and_nothing_else(footage, tmp_path, kind):
    import transformers

    folder, patches_of = tiny_model(kind, tmp_path / "model")
    settings = {"backbone": str(folder), "precision": "float32", "storage": "float16"}
    tokens, _ = cached(footage, tmp_path / "workspace", "cpu", **settings)
    pixels = torch.from_numpy(np.stack(decoded(footage / "a.mp4"))) / 255
    images = ((pixels - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])).permute(0, 3, 1, 2)
    assert tokens.shape[1] == 256
    assert error(tokens, patches_of(transformers.AutoModel.from_pretrained(folder), images)) < 0.001
    assert tc.extract_tokens(tc.ExtractSettings(), tmp_path / "workspace").frames_encoded == 0


@pytest.mark.parametrize(
    ("name", "released"), [("dinov2-small", "d187f6c307efdc30"), ("clip-vit-b16", "1c798532ca1137e2")]
)
def test_released_caches_keep_their_fingerprints(name, released):
    encoding = Encoding(backbone=name, precision="float32", fit="crop")
    assert load_backbone(name, 224).identity(encoding).fingerprint == released
