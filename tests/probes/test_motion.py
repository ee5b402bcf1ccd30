import pytest
import torch
from torch.nn import functional as F

from tests.probes.samples import trained_looking
from tmask_cache.bench.textbook import textbook_flow
from tmask_cache.probes.base import Clips, Shape
from tmask_cache.probes.catalogue import build_probe
from tmask_cache.probes.motion import FLOW_TERMS, describe_motion, motion_widths


def blob(right, down):
    """One clip of a blob that crosses an 8 by 8 grid."""
    time, place = torch.linspace(-2, 2, 16)[:, None, None], torch.arange(8) - 3.5
    shape = torch.exp(-((place - right * time) ** 2 + (place[:, None] - down * time) ** 2) / 2)
    return (shape.flatten(1)[..., None] * torch.randn(32, generator=torch.Generator().manual_seed(0)))[None]


@pytest.mark.parametrize(("way", "right", "down"), [(0, -1, 0), (1, 0, -1), (2, 1, 0), (3, 0, 1)])
def test_the_flow_tells_which_way_something_moves(way, right, down):
    flow = describe_motion(blob(right, down))[0, 0, : motion_widths(16)[0]].view(FLOW_TERMS, 4, -1)
    assert flow[0].mean(1).argmax() == way


def test_what_the_tokens_show_does_not_change_their_motion():
    """Another look is another basis of the channels, and something that is added to every token."""
    torch.manual_seed(0)
    tokens, (basis, _) = torch.randn(2, 6, 16, 32), torch.linalg.qr(torch.randn(32, 32))
    torch.testing.assert_close(describe_motion(tokens @ basis + 3), describe_motion(tokens), atol=1e-3, rtol=0)


def test_a_still_scenes_noise_stays_small():
    torch.manual_seed(0)
    probe, noise = build_probe("flow", Shape(16, 64, 32, 2)), torch.randn(1, 16, 64, 32)
    still, moving = (probe.embed(Clips(x + 0.01 * noise))[:, -sum(motion_widths(16)) :] for x in (0, blob(1, 0)))
    assert F.mse_loss(still, 0 * still) < 0.05 < 1 < F.mse_loss(moving, 0 * moving)


@pytest.mark.parametrize(("frames", "patches"), [(2, 1), (3, 6), (16, 64), (35, 4)])
def test_any_number_of_frames_and_patches_equals_the_textbook(frames, patches):
    probe = trained_looking("flow", shape=Shape(frames, patches, 16, 3, token_rms=2.0))
    tokens = torch.randn(2, frames, patches, 16, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(probe(tokens), textbook_flow(probe, tokens, None), atol=2e-4, rtol=1e-4)
