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
from tests.backbones.tiny import CPU, error
from tmask_cache.backbones.catalogue import load_backbone
from tmask_cache.cache.settings import Encoding
from tmask_cache.extract.encoder import Encoder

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


@pytest.mark.parametrize("name", ["dinov2-small", "clip-vit-b16"])
@pytest.mark.parametrize(
    ("settings", "tolerance"), [({"precision": "float32", "storage": "float16"}, 0.001), ({}, 0.035)]
)
def test_cached_tokens_match_the_library(footage, tmp_path, device, name, settings, tolerance, notes):
    tokens, pooled = cached(footage, tmp_path, device, backbone=name, **settings)
    expected = reference(name, footage / "a.mp4")
    assert error(tokens, expected[:, 1:]) < tolerance
    assert error(pooled[:, 0], expected[:, 0]) < tolerance
    assert "not used here" not in notes.text
    ours, theirs = ((x[1:] - x[:-1]).abs().mean(-1) for x in (tokens, expected[:, 1:]))
    tau = tc.distance_mode(theirs) + 0.1
    assert 0.1 < (theirs < tau).float().mean() < 0.95
    assert ((ours < tau) == (theirs < tau)).float().mean() >= 0.98


@torch.no_grad()
def test_siglip2_gives_its_librarys_tokens_and_their_mean_as_summary(footage):
    import transformers

    source, frames = "google/siglip2-base-patch16-224", decoded(footage / "a.mp4")[:1]
    backbone = load_backbone("siglip2-base", 224)
    images = transformers.AutoImageProcessor.from_pretrained(source)(frames, return_tensors="pt").pixel_values
    expected = backbone.model(images).last_hidden_state
    encoder = Encoder(backbone, backbone.identity(Encoding(precision="float32", storage="float16")), CPU)
    rows = encoder.start(torch.from_numpy(np.stack(frames)))()
    assert error(torch.from_numpy(rows["tokens"]), expected) < 0.001
    assert error(torch.from_numpy(rows["pooled"][:, 0]), expected.mean(1)) < 0.001


@pytest.mark.parametrize(
    ("name", "released"), [("dinov2-small", "d187f6c307efdc30"), ("clip-vit-b16", "1c798532ca1137e2")]
)
def test_released_caches_keep_their_fingerprints(name, released):
    """CLIP's also shows that it runs with QuickGELU."""
    encoding = Encoding(backbone=name, precision="float32", fit="crop")
    assert load_backbone(name, 224).identity(encoding).fingerprint == released
