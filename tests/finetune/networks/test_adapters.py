"""The methods with a frozen backbone, against the libraries' models and each method written out plainly."""

import open_clip
import pytest
import torch
from torch.nn import functional as F

from tests.backbones.tiny import from_open_clip, from_transformers
from tests.finetune.networks.tiny import CLASSES, clips, images, stirred, tiny_clip
from tmask_cache.errors import UserError
from tmask_cache.finetune.networks.catalogue import build_network, check_network, restore_network
from tmask_cache.finetune.networks.stand_ins import Draws

PIXELS = clips(2)
WORDS = ["moving left", "moving right", "sit down"]


def close(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-3)


def cls_tokens(model, between):
    """open_clip's tower on [clips, frames, tokens, dim], with `between(number, block, stream)` as each block."""
    stream = model.visual._embeds(images(PIXELS)).unflatten(0, (2, -1))
    for number, block in enumerate(model.visual.transformer.resblocks):
        stream = between(number, block, stream)
    return stream[:, :, 0]


def attention(block, stream):
    return block.attention(block.ln_1(stream.flatten(0, 1))).view(stream.shape)


def convolved(adapter, grid):
    """[clips, frames, rows, columns, dim] through a 3D convolution, as the authors have it."""
    kernel = adapter.mix.weight
    kernel = kernel[..., None] if kernel.shape[-1] == 1 else kernel[:, :, None]
    mixed = F.conv3d(adapter.down(grid).movedim(-1, 1), kernel, adapter.mix.bias, padding="same", groups=len(kernel))
    return adapter.up(mixed.movedim(1, -1))


def on_patches(stream, change):
    added = change(stream[:, :, 1:].unflatten(2, (4, 4))).flatten(2, 3)
    return torch.cat([torch.zeros_like(stream[:, :, :1]), added], 2)


def with_frame_vectors(model, network):
    vectors = network.frame_vectors.repeat(2, 1)[:, None]
    return model.visual.ln_pre.register_forward_pre_hook(lambda module, given: given[0] + vectors)


@pytest.mark.parametrize("name", ["st-adapter clip", "st-adapter dinov2", "aim clip", "aim dinov2", "m2-clip clip"])
def test_a_new_network_gives_the_frozen_models_output(name, tiny, libraries):
    method, family = name.split()
    model = libraries[family][1]
    if family == "clip":
        raw, norm = model.visual.transformer(model.visual._embeds(images(PIXELS))), model.visual.ln_post
    else:
        raw, norm = model.encoder(model.embeddings(images(PIXELS))).last_hidden_state, model.layernorm
    raw = raw[:, 0].unflatten(0, (2, -1))
    close(tiny(name).eval().features(PIXELS), norm(raw).mean(1) if method == "aim" else norm(raw.mean(1)))


def test_a_new_m2_clip_scores_names_as_clip_does(tiny, libraries):
    model, network = libraries["clip"][1], tiny("m2-clip")
    videos = F.normalize(model.encode_image(images(PIXELS)).unflatten(0, (2, -1)).mean(1))
    names = model.encode_text(open_clip.tokenize([f"A video of {words}" for words in WORDS]), normalize=True)
    close(network.name_logits(network.cls_tokens(PIXELS)), model.logit_scale.exp() * videos @ names.T)


def test_st_adapter_is_the_plain_form(tiny, libraries):
    model, network = libraries["clip"][1], stirred(tiny("st-adapter")).eval()

    def between(number, block, stream):
        stream = stream + attention(block, stream)
        stream = stream + on_patches(stream, lambda grid: convolved(network.adapters[number], grid))
        return stream + block.mlp(block.ln_2(stream))

    close(network.features(PIXELS), model.visual.ln_post(cls_tokens(model, between).mean(1)))


def test_aim_is_the_plain_form(tiny, libraries):
    model, network = libraries["clip"][1], stirred(tiny("aim")).eval()

    def between(number, block, stream):
        stream = stream + network.time[number](attention(block, stream.transpose(1, 2).contiguous()).transpose(1, 2))
        attended = attention(block, stream)
        stream = stream + attended + network.space[number](attended)
        return stream + block.mlp(block.ln_2(stream)) + 0.5 * network.joint[number](block.ln_2(stream))

    with with_frame_vectors(model, network):
        close(network.features(PIXELS), network.norm(cls_tokens(model, between)).mean(1))


def test_m2_clip_is_the_plain_form(tiny, libraries):
    model, network = libraries["clip"][1], stirred(tiny("m2-clip")).eval()

    def between(number, block, stream):
        stream = stream + attention(block, stream)
        change = on_patches(stream, lambda grid: convolved(network.change[number], grid - grid[:, [0, 0, 1, 2]]))
        stream = stream + change + convolved(network.time[number], stream[:, :, :, None])[:, :, :, 0]
        return stream + block.mlp(block.ln_2(stream))

    close(network.features(PIXELS), model.visual.ln_post(cls_tokens(model, between).mean(1)))


def test_m2_clips_extra_loss_by_a_worked_example(tiny, monkeypatch):
    network = tiny("m2-clip")
    network.features(clips(3))
    monkeypatch.setattr(network, "name_logits", lambda tokens: torch.tensor([[4.0, 1, 1], [2, 2, 1], [1, 3, 1]]).log())
    by_name = torch.tensor([4 / 6, 2 / 5, 3 / 5]).log()
    to_texts = torch.tensor([4 / 9, 2 / 6, 3 / 5]).log()
    to_videos = torch.tensor([8**0.5 / 7, 8**0.5 / 7, 3 / 6]).log()
    close(network.extra_loss(torch.tensor([0, 0, 1])), -(by_name + (to_texts + to_videos) / 2) / 2)


def test_vita_clip_is_the_plain_form(tiny, libraries):
    model, network = libraries["clip"][1], stirred(tiny("vita-clip")).eval()

    def between(number, block, stream):
        prompts = network.prompts[number]
        projected = prompts.project(stream[:, :, 0])
        summaries = projected + prompts.summary(*[prompts.summary_norm(projected)] * 3)[0]
        further = prompts.global_prompts, (prompts.local_prompts + projected)[:, None], summaries[:, :, None]
        joined = torch.cat([stream, *(tokens.expand(2, 4, -1, -1) for tokens in further)], 2)
        return block(joined.flatten(0, 1)).view(joined.shape)[:, :, : stream.shape[2]]

    with with_frame_vectors(model, network):
        videos = F.normalize((model.visual.ln_post(cls_tokens(model, between)) @ model.visual.proj).mean(1))

    def learned(module, given, words):
        return torch.cat([words[:, :1], network.classifier.prompts, words[:, 9:]], 1)

    with model.token_embedding.register_forward_hook(learned):
        names = model.encode_text(open_clip.tokenize([f"{'x ' * 8}{words}." for words in WORDS]), normalize=True)
    close(network(PIXELS), model.logit_scale.exp() * videos @ names.T)


def test_random_frozen_weights_are_the_same_everywhere():
    """Runs do not store them. NumPy's MT19937 with this seed starts with 1791095845, the bytes 37, -12, -63, 106."""
    assert Draws(1).uniform(128, 4).tolist() == [37.5, -11.5, -62.5, 106.5]


@pytest.mark.parametrize(
    ("method", "backbone", "weights", "size", "said"),
    [
        ("st_adapter", None, None, 224, "no method 'st_adapter'.*st-adapter"),
        ("vita-clip", "dinov2-base", None, 224, "cannot use the backbone dinov2-base.*clip-vit-b16"),
        ("aim", "dinov2-small", None, 100, "--image-size 112"),
        ("aim", None, "mine.pt", 224, "--backbone FOLDER"),
        ("aim", "hf:some/model", "random", 224, "random needs one of"),
        ("aim", "swin-b", None, 224, "cannot use the backbone swin-b"),
        ("tsm", "dinov2-base", None, 224, "cannot use the backbone.*resnet50"),
        ("i3d", None, None, 224, "no weights to download.*pytorch-i3d.*--weights random"),
        ("tsm", None, "absent.pt", 224, "no file .*absent.pt.*--weights imagenet"),
    ],
)
def test_a_wrong_choice_is_refused_before_any_download(method, backbone, weights, size, said, monkeypatch):
    monkeypatch.setattr("tmask_cache.finetune.networks.backbone_weights.load_backbone", None)
    with pytest.raises(UserError, match=said):
        check_network(method, backbone, weights, 8, size)


def test_backbones_without_what_a_method_needs_are_refused(tmp_path, libraries):
    from_transformers(tmp_path / "siglip", "SiglipVisionModel")
    (tmp_path / "mute").mkdir()
    from_open_clip(tmp_path / "mute")
    for method, folder in (
        ("aim", tmp_path / "siglip"),
        ("m2-clip", tmp_path / "mute"),
        ("vita-clip", libraries["dinov2"][0]),
    ):
        with pytest.raises(UserError, match="cannot use the backbone"):
            check_network(method, str(folder), None, 4, 32)


def test_a_class_name_too_long_for_the_text_side_is_refused(tiny):
    with pytest.raises(UserError, match="has 73 tokens, and the text side has room for 69"):
        tiny("vita-clip", classes=["left", "far " * 70])


def test_a_run_refuses_a_backbone_whose_text_side_has_changed(tmp_path):
    from safetensors.torch import save_file

    model = tiny_clip(tmp_path)
    start = check_network("m2-clip", str(tmp_path), None, 4, 32)
    model.ln_final.bias += 1
    save_file(model.state_dict(), tmp_path / "open_clip_model.safetensors")
    with pytest.raises(UserError, match="other weights than when this run was trained"):
        restore_network(start, CLASSES, build_network(start, CLASSES).state_dict())


@pytest.mark.parametrize(
    ("name", "factors"),
    [
        ("st-adapter dinov2", {"adapters.1.mix.weight": 50, "adapters.1.up.weight": 0.1, "classifier.1.weight": 1}),
        ("st-adapter clip", {"adapters.1.mix.weight": 1, "adapters.1.up.weight": 1}),
        ("aim dinov2", {"frame_vectors": 3, "joint.2.up.weight": 0.3, "joint.2.down.weight": 1, "norm.bias": 1}),
        ("m2-clip", {"text_adapter.up.weight": 0.5, "projected_time.up.weight": 1}),
        ("video-swin", {"body.norm.weight": 0.1, "classifier.1.weight": 1}),
    ],
)
def test_the_documented_rates_reach_their_parameters(name, factors, tiny):
    network = tiny(name)
    assert {key: network.rate_factor(key) for key, _ in network.named_parameters() if key in factors} == factors
