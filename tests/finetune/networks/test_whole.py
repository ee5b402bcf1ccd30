"""The networks that train whole, against torchvision, timm and plain forms, and their files of weights."""

import re

import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional as F
from torchvision.models import get_model_weights
from torchvision.models.resnet import Bottleneck, ResNet
from torchvision.models.video import SwinTransformer3d

from tests.backbones.tiny import error, scrambled
from tests.finetune.networks.tiny import CLASSES, clips, images
from tmask_cache.errors import UserError
from tmask_cache.finetune.networks import i3d, tsm
from tmask_cache.finetune.networks.base import IMAGENET
from tmask_cache.finetune.networks.catalogue import build_network, check_network, restore_network

pytestmark = pytest.mark.usefixtures("shallow")


def started(method, backbone, content, path, frames=4, size=32):
    torch.save(content, path)
    return check_network(method, backbone, str(path), frames, size)


def plain_swin(dim=32, depths=(2, 2)):
    return scrambled(SwinTransformer3d([2, 4, 4], dim, list(depths), [1, 2], [8, 7, 7]))


@pytest.mark.parametrize(("frames", "size"), [(19, 34), (4, 56)], ids=["padded and shifted", "whole windows"])
def test_video_swin_is_torchvisions_with_its_gradients(frames, size, tmp_path, device):
    plain, pixels = plain_swin(), clips(2, frames, size)
    network = build_network(
        started("video-swin", "swin-t", plain.state_dict(), tmp_path / "w.pth", frames, size), CLASSES
    )
    plain.head = nn.Identity()
    expected = plain(images(pixels, *IMAGENET).unflatten(0, (2, -1)).transpose(1, 2))
    found = network.eval().to(device).features(pixels.to(device)).cpu()
    limit = 1e-4 if device == "cpu" else 1e-2  # cuDNN's convolutions use TF32.
    assert error(found, expected) < limit
    (found.square().sum() + expected.square().sum()).backward()
    for name, parameter in plain.named_parameters():
        assert error(network.body.get_parameter(name).grad.cpu(), parameter.grad) < 10 * limit, name


def test_an_inflated_swin_gives_a_still_clip_the_image_models_output(tmp_path, monkeypatch):
    plain = scrambled(timm.models.SwinTransformer(56, embed_dim=32, depths=(2, 2), num_heads=(1, 2)))
    save_file(plain.state_dict(), tmp_path / "blob")
    asked = []
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda repo, name: asked.append(repo) or tmp_path / "blob")
    network, still = build_network(check_network("video-swin", "swin-t", "imagenet", 6, 56), CLASSES), clips(2, 1, 56)
    expected = plain.forward_features(images(still, *IMAGENET)).mean((1, 2))
    assert error(network.eval().features(still.expand(-1, 6, -1, -1, -1)), expected) < 1e-4
    assert asked == ["timm/swin_tiny_patch4_window7_224.ms_in1k"]


def test_the_same_kinetics_weights_have_one_digest_from_the_hub_and_from_the_authors_file(tmp_path, monkeypatch):
    weights, address = plain_swin().state_dict(), get_model_weights("swin3d_t").KINETICS400_V1.url
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr("torch.hub.download_url_to_file", lambda url, to, *_, **__: torch.save(weights, to))
    from_hub = check_network("video-swin", "swin-t", None, 4, 32)
    assert from_hub.weights == "kinetics" and (tmp_path / "hub/checkpoints" / address.rpartition("/")[2]).exists()

    renamed = {"features.0": "layers.0.blocks", "features.1": "layers.0.downsample", "features.2": "layers.1.blocks"}
    renamed |= {"mlp.0": "mlp.fc1", "mlp.3": "mlp.fc2", "backbone.head": "cls_head.fc_cls"}
    theirs = {re.sub("|".join(renamed), lambda m: renamed[m[0]], f"backbone.{k}"): v for k, v in weights.items()}
    from_file = started("video-swin", "swin-t", {"meta": {"epoch": 30}, "state_dict": theirs}, tmp_path / "theirs.pth")
    weights["norm.bias"] += 1e-3
    assert from_hub.digest == from_file.digest != started("video-swin", "swin-t", weights, tmp_path / "w.pth").digest


def test_a_failed_download_never_falls_back(tmp_path, monkeypatch):
    def offline(*given, **named):
        raise OSError("Network is unreachable")

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr("torch.hub.download_url_to_file", offline)
    with pytest.raises(
        UserError, match=r"kinetics weights .* unreachable\nGive --weights FILE .*\), or --weights imagenet"
    ):
        check_network("video-swin", "swin-t", None, 4, 32)


class RunsCode:
    def __reduce__(self):
        return print, ("This file ran code.",)


def test_wrong_files_are_refused_with_their_fault(tmp_path, capsys):
    right, path = plain_swin().state_dict(), tmp_path / "w.pth"
    for content, said in (
        (plain_swin(dim=64).state_dict(), r"wrong shape: patch_embed.proj.weight is \[64, 3, 2, 4, 4\], not \[32, "),
        (plain_swin(depths=(2, 4)).state_dict(), r"Unknown: features\.2\.2\."),
        (right | {"norm.bias": torch.full((64,), torch.nan)}, "Not finite: norm.bias"),
        ([1, 2], "Missing: patch_embed"),
        (right | {"extra": RunsCode()}, "Python objects, which are never loaded"),
    ):
        with pytest.raises(UserError, match=said):
            started("video-swin", "swin-t", content, path)
    assert not capsys.readouterr().out
    torch.save(right, path)
    for name, content in (
        ("cut.pth", path.read_bytes()[:5000]),
        ("a.pt", b""),
        ("b.pt", b"<html>"),
        ("c.safetensors", b"x"),
    ):
        (tmp_path / name).write_bytes(content)
        with pytest.raises(UserError, match="is damaged"):
            check_network("video-swin", "swin-t", str(tmp_path / name), 4, 32)


def test_a_trained_network_needs_its_starting_file_no_longer(tmp_path):
    start = started("video-swin", "swin-t", plain_swin().state_dict(), tmp_path / "w.pth")
    network = build_network(start, CLASSES, seed=3).eval()
    (tmp_path / "w.pth").unlink()
    assert torch.equal(restore_network(start, CLASSES, network.state_dict())(clips(1)), network(clips(1)))


def test_tsm_from_its_authors_layout_is_a_resnet_with_shifts(tmp_path):
    def shift(module, given):
        maps, eighth = given[0].unflatten(0, (2, -1)), given[0].shape[1] // 8
        moved = torch.zeros_like(maps)
        moved[:, :-1, :eighth], moved[:, 1:, eighth : 2 * eighth] = (
            maps[:, 1:, :eighth],
            maps[:, :-1, eighth : 2 * eighth],
        )
        moved[:, :, 2 * eighth :] = maps[:, :, 2 * eighth :]
        return moved.flatten(0, 1)

    plain, pixels = ResNet(Bottleneck, list(tsm.DEPTHS)), clips(2, size=48)
    named = {re.sub(r"(layer.*conv1)", r"\1.net", f"base_model.{k}"): v for k, v in plain.state_dict().items()}
    named = {f"module.{name.replace('base_model.fc', 'new_fc')}": value for name, value in named.items()}
    network = build_network(
        started("tsm", None, {"epoch": 50, "state_dict": named}, tmp_path / "w.pth", size=48), CLASSES
    )
    plain.fc = nn.Identity()
    for block in (part for part in plain.modules() if isinstance(part, Bottleneck)):
        block.conv1.register_forward_pre_hook(shift)
    found, expected = network.features(pixels), plain(images(pixels, *IMAGENET)).unflatten(0, (2, -1)).mean(1)
    (found.square().sum() + expected.square().sum()).backward()
    assert error(found, expected) < 1e-3
    assert error(network.body.conv1.weight.grad, plain.conv1.weight.grad) < 3e-2
    assert error(network.body.layer4[0].bn3.running_var, plain.layer4[0].bn3.running_var) < 1e-4


@pytest.mark.parametrize(("frames", "size"), [(4, 32), (9, 37)])
def test_i3d_from_pytorch_i3ds_layout_pads_as_tensorflow_does(frames, size, tmp_path):
    torch.manual_seed(0)
    file = {"logits.conv3d.weight": torch.zeros(400, 40, 1, 1, 1), "logits.conv3d.bias": torch.zeros(400)}

    def padded(maps, kernel, stride):
        for axis, (k, s) in enumerate(zip(kernel, stride, strict=True)):
            total = max(0, (-(-maps.shape[2 + axis] // s) - 1) * s + k - maps.shape[2 + axis])
            maps = F.pad(maps, [0, 0] * (2 - axis) + [total // 2, total - total // 2])
        return maps

    def unit(name, maps, width, k=1, s=1):
        parts = {"conv3d": nn.Conv3d(maps.shape[1], width, k, s, bias=False), "bn": nn.BatchNorm3d(width, eps=1e-3)}
        parts["bn"].running_var.uniform_(0.1, 0.3)
        file.update(nn.ModuleDict(parts).state_dict(prefix=f"{name}."))
        return parts["bn"].eval()(parts["conv3d"](padded(maps, [k] * 3, [s] * 3))).relu()

    def pool(maps, kernel, stride):
        return F.max_pool3d(padded(maps, kernel, stride), kernel, stride)

    pixels = clips(2, frames, size)
    maps = pool(unit("Conv3d_1a_7x7", (pixels / 127.5 - 1).movedim(-1, 1), 64, 7, 2), (1, 3, 3), (1, 2, 2))
    maps = unit("Conv3d_2c_3x3", unit("Conv3d_2b_1x1", maps, 64), 192, 3)
    pools = ((1, 3, 3), (1, 2, 2)), ((3, 3, 3), (2, 2, 2)), ((2, 2, 2), (2, 2, 2))
    for (name, widths), before in zip(i3d.MIXED.items(), pools, strict=True):
        maps, b = pool(maps, *before), f"Mixed_{name}.b"
        wide = (unit(f"{b}{n}b", unit(f"{b}{n}a", maps, widths[2 * n - 1]), widths[2 * n], 3) for n in (1, 2))
        maps = torch.cat(
            [unit(f"{b}0", maps, widths[0]), *wide, unit(f"{b}3b", pool(maps, [3] * 3, [1] * 3), widths[5])], 1
        )
    network = build_network(started("i3d", None, file, tmp_path / "rgb.pt", frames, size), CLASSES)
    assert error(network.eval().features(pixels), maps.mean((2, 3, 4))) < 1e-4
