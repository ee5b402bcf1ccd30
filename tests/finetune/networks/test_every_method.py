"""What holds for all seven."""

import pytest
import torch
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from tests.backbones.tiny import error
from tests.finetune.networks.tiny import CLASSES, clips, images, stirred
from tmask_cache.finetune.networks.catalogue import build_network, check_network, restore_network
from tmask_cache.finetune.networks.methods import METHODS, forward_flops
from tmask_cache.probes.base import Shape
from tmask_cache.probes.linear import LinearProbe
from tmask_cache.system.plugins import seeded

NAMES = [*METHODS, "st-adapter dinov2", "aim dinov2"]
PAPERS_CLASSES = [f"activity number {number}" for number in range(34)]
PARAMETERS = {
    "st-adapter": 7_136_290,
    "aim": 10_691_362,
    "vita-clip": 28_600_320 + 139_264,
    # The authors' 15,326,242 have a second text adapter, of 394,112, which only the masked-word loss uses.
    "m2-clip": 14_538_018 + 394_112,
    # Each with its published count for 400 or 1,000 classes, less the head's rows past 34.
    "video-swin": 88_048_984 - 366 * 1025,
    "tsm": 25_557_032 - 966 * 2049,
    "i3d": 12_697_264 - 366 * 1025,
}


def loss_of(network, pixels, labels, dtype=torch.float32):
    with torch.autocast(pixels.device.type, torch.bfloat16, dtype == torch.bfloat16):
        losses, extra = F.cross_entropy(network(pixels).float(), labels, reduction="none"), network.extra_loss(labels)
    return (losses if extra is None else losses + extra).mean()


@pytest.mark.parametrize("method", METHODS)
def test_parameters_and_operations_at_the_papers_shape(method):
    with torch.device("meta"):
        start = check_network(method, None, "random", 16, 224)
        network = build_network(start, PAPERS_CLASSES)
    assert network.trainable_parameters == PARAMETERS[method]
    with FlopCounterMode(display=False) as counter:
        network.features(torch.empty(1, 16, 224, 224, 3, device="meta"))
    assert forward_flops(method, start.backbone, 16, 224) == pytest.approx(counter.get_total_flops(), rel=0.02)


def fades(pairs, size, seed):
    """Noise that grows brighter, and the same frames in reverse."""
    pixels = clips(pairs, 4, size, seed) // 4 + torch.arange(0, 256, 64).view(4, 1, 1, 1)
    return torch.cat([pixels, pixels.flip(1)]), torch.arange(2).repeat_interleave(pairs)


def test_linear_cannot_tell_the_order(libraries):
    tokens = libraries["dinov2"][1](images(fades(8, 32, 0)[0])).last_hidden_state.unflatten(0, (16, 4))
    logits = LinearProbe(Shape(4, 16, 32, 2))(torch.stack([tokens[:, :, 0], tokens[:, :, 3:].mean(2)], 2).mean(1, True))
    torch.testing.assert_close(*logits.chunk(2))


@pytest.mark.parametrize("name", NAMES)
def test_it_learns_the_order_of_frames_and_stores_only_what_changed(name, tiny):
    frozen = METHODS[name.split()[0]].frozen
    size, rate, steps = (16, 1e-2, 50) if frozen else (8, 1e-3, 30)
    network = tiny(name, size=size, classes=CLASSES[:2])
    before = {key: value.clone() for key, value in network.named_buffers()}
    # AIM can see the order through its frame vectors alone, and they start at zero.
    groups = [{"params": [p], "lr": 10 * rate if n == "frame_vectors" else rate} for n, p in network.named_parameters()]
    optimiser = torch.optim.AdamW(groups, fused=True)
    with seeded(0, torch.device("cpu")):
        for step in range(steps):
            loss_of(network, *fades(4 if frozen else 2, size, step)).backward()
            optimiser.step()
            optimiser.zero_grad()
    pixels, labels = fades(16, size, 1000)
    logits = network.eval()(pixels)
    assert (logits.argmax(1) == labels).float().mean() >= 0.9

    moved = {key for key, value in network.named_buffers() if not torch.equal(value, before[key])}
    assert moved == {key for key in before if "running_" in key}
    assert network.state_dict().keys() == moved | dict(network.named_parameters()).keys()
    assert torch.equal(restore_network(tiny.start, CLASSES[:2], network.state_dict())(pixels), logits)


@pytest.mark.parametrize("name", METHODS)
def test_checkpointing_changes_neither_gradients_nor_statistics(name, tiny, device):
    networks, pixels = [stirred(tiny(name)).to(device) for _ in range(2)], clips(3).to(device)
    networks[1].checkpointing = True
    for network in networks:
        with seeded(0, pixels.device):
            loss_of(network, pixels, torch.arange(3, device=device)).backward()
    plain, again = (torch.cat([p.grad.flatten() for p in n.parameters() if p.grad is not None]) for n in networks)
    assert error(again, plain) < (1e-6 if device == "cpu" else 1e-2)
    torch.testing.assert_close(*(network.state_dict() for network in networks))


@pytest.mark.parametrize("name", NAMES)
def test_a_checkpointed_step_in_bfloat16_is_near_to_float32(name, tiny, device):
    network, pixels, found = stirred(tiny(name, size=16)).to(device), clips(2, size=16).to(device), []
    network.train(name not in ("tsm", "i3d"))  # BatchNorm of so few values magnifies any rounding.
    for dtype, network.checkpointing in (torch.float32, False), (torch.bfloat16, True):
        with seeded(0, pixels.device):
            loss_of(network, pixels, torch.arange(2, device=device), dtype).backward()
        found.append(torch.cat([p.grad.flatten() for p in network.parameters() if p.grad is not None]))
        network.zero_grad()
    assert found[1].dtype == torch.float32 and 0 < error(found[1], found[0]) < 0.2


def saved_bytes(network, count, dtype, device):
    storages, pixels = {}, clips(count, network.frames, network.image_size).to(device)

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda nothing: nothing):
        loss_of(network, pixels, torch.zeros(count, dtype=torch.long, device=device), dtype)
    return sum(storage.nbytes() for storage in storages.values())


@pytest.mark.parametrize("name", NAMES)
def test_stated_memory_is_what_autograd_saves(name, tiny, device):
    network = tiny(name, size=32 if name == "tsm" else 64).to(device)
    for dtype, network.checkpointing in (torch.float32, False), (torch.bfloat16, False), (torch.float32, True):
        if (device, dtype) == ("cpu", torch.bfloat16) and name in ("tsm", "i3d"):
            continue  # Most processors take seconds for each such convolution.
        each = saved_bytes(network, 3, dtype, device) - saved_bytes(network, 2, dtype, device)
        assert network.kept_bytes(dtype, torch.device(device)) == pytest.approx(each, rel=0.1), dtype


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*METHODS, "st-adapter dinov2-base", "aim dinov2-base"])
def test_a_step_at_the_papers_shape_agrees_with_float32_and_fits_its_stated_memory(name):
    (method, _, backbone), cuda = name.partition(" "), torch.device("cuda")
    torch.ones(8, 8, device=cuda).square().matmul(torch.ones(8, 8, device=cuda))  # cuBLAS takes its workspace.
    before = torch.cuda.memory_allocated()
    network = build_network(check_network(method, backbone or None, "random", 16, 224), PAPERS_CLASSES).to(cuda)
    pixels, labels = clips(8, 16, 224).to(cuda), torch.arange(8, device=cuda)
    for network.checkpointing in (False, True):
        network.zero_grad()
        torch.cuda.reset_peak_memory_stats()
        loss_of(network, pixels, labels, torch.bfloat16).backward()
        stated = 8 * network.clip_bytes(None, torch.bfloat16, cuda, None) + network.fixed_bytes(torch.bfloat16)
        stated += 2 * 4 * network.trainable_parameters
        print(name, network.checkpointing, peak := torch.cuda.max_memory_allocated() - before, stated)
        assert 0.6 * stated < peak < 1.1 * stated
        assert all(p.grad.isfinite().all() for p in network.parameters() if p.grad is not None)
    with torch.no_grad():
        exact = network.eval().features(pixels[:2])
        with torch.autocast("cuda", torch.bfloat16):
            assert error(network.features(pixels[:2]).float(), exact) < 0.05
