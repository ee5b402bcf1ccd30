"""`export onnx`: a backbone, a mask and a probe as one graph. This module owns the ONNX libraries."""

import contextlib
import importlib.util
import json
import logging
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tmask_cache.bench import textbook
from tmask_cache.errors import UserError
from tmask_cache.export.result import Exported
from tmask_cache.predict.backbone_names import backbone_of, shareable
from tmask_cache.predict.frames_model import FramesModel
from tmask_cache.predict.opening import open_model
from tmask_cache.predict.settings import PredictSettings
from tmask_cache.probes.attentive import AttentiveProbe
from tmask_cache.probes.self_attention import SelfAttentionProbe
from tmask_cache.probes.step import StepProbe
from tmask_cache.system.destinations import destination
from tmask_cache.system.files import PathLike, replacing
from tmask_cache.system.progress import log
from tmask_cache.system.resources import cores

FORMAT_VERSION = 1
_OPSET = 18
_MOST_BYTES = 2**31 - 1
_TOLERANCE = 0.01
# The fast forms of these loop over clips or choose rows by value, which a graph cannot.
_PLAIN_FORMS: dict[type, Callable[..., Tensor]] = {
    AttentiveProbe: textbook.textbook_attn,
    SelfAttentionProbe: textbook.textbook_self_attn,
    StepProbe: textbook.textbook_step,
}


def export_onnx(
    run: PathLike,
    out: PathLike,
    workspace: PathLike | None = None,
    *,
    backbone: str | None = None,
    trust_code: bool = False,
    overwrite: bool = False,
) -> Exported:
    """Write a run or a model file as a graph from `frames` to `logits`, if ONNX Runtime then gives our logits."""
    if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise UserError("Exporting to ONNX needs an extra. Run `pip install 'tmask-cache[onnx]'`.")
    opened = open_model(run, workspace, PredictSettings(backbone=backbone, trust_code=trust_code))
    path = destination(out, (".onnx",), opened.inputs, _is_our_graph, overwrite)
    model = FramesModel(opened.predictor)
    log.info(f"Tracing {model.card.name} and checking the graph. With a large backbone this takes minutes.")
    clips = _moving_squares(model)
    graph = _trace(model, clips[:2])
    _check(graph, model, clips)
    with replacing(path) as partial:
        partial.write_bytes(graph)
    return Exported(path, len(model.classes), len(graph))


class _Graph(nn.Module):
    def __init__(self, model: FramesModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, frames: Tensor) -> Tensor:
        clips, probe = self.model.clips(frames), self.model.probe
        plain = _PLAIN_FORMS.get(type(probe))
        return plain(probe, clips.tokens, clips.keep) if plain else probe(clips)


def _trace(model: FramesModel, example: Tensor) -> bytes:
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    try:
        with _quiet(), torch.no_grad():
            traced = torch.export.export(
                _Graph(model).eval(), (example,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}]
            )
            program = torch.onnx.export(
                traced,
                opset_version=_OPSET,
                output_names=["logits"],
                custom_translation_table={torch.ops.aten.sort.stable: _stable_sort},
                verbose=False,
            )
    except Exception as error:  # Whatever a user's probe, or one of the many backbones, may raise.
        cause = str(error.__cause__ or error).strip().partition("\n")[0][:300]
        raise UserError(
            f"{model.card.name} cannot be written as a graph ({cause}). Its code may not branch on values, or take "
            "`len` of a batch (use `shape[0]`). `tmask-cache export model` has no such limit."
        ) from error
    assert program
    graph: Any = program.model.graph
    if (size := sum(value.const_value.nbytes for value in graph.initializers.values())) > _MOST_BYTES:
        raise UserError(f"The weights take {size:,} bytes, and an ONNX file holds 2 GiB. Train on an earlier --layer.")
    # Each node's stack trace has this machine's paths.
    ClearMetadataAndDocStringPass()(program.model)
    for value in (*graph.inputs, *graph.outputs):
        value.shape = type(value.shape)(["clips", *value.shape[1:]])
    program.model.metadata_props.update(_metadata(model))
    return program.model_proto.SerializeToString()


def _stable_sort(values: Any, stable: bool = True, dim: int = -1, descending: bool = False) -> Any:
    """The exporter lacks it. ONNX's TopK gives ties to the lower index."""
    from onnxscript import opset18

    count: Any = opset18.Constant(value_ints=[values.shape[dim]])
    return opset18.TopK(values, count, axis=dim, largest=int(descending))


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of PyTorch's own deprecations, and of libraries that it could have used."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def _metadata(model: FramesModel) -> dict[str, str]:
    card = shareable(model.card)
    about: dict[str, Any] = {
        "tmask_cache_format": FORMAT_VERSION,
        "classes": card.classes,
        "sampling": card.sampling.model_dump(),
        "backbone": backbone_of(card),
    }
    about |= {name: card.cache_identity.get(name) for name in ("image_size", "fit", "grey_ranges", "regions")}
    about |= card.model_dump(include={"name", "tau", "temperature", "clip_seconds", "clip_range"})
    return {name: json.dumps(value) for name, value in about.items()}


def _moving_squares(model: FramesModel) -> Tensor:
    """Three synthetic clips, each partly still, so that a mask has something to remove."""
    size, frames, random = model.image_size, model.sampling.frames, torch.Generator().manual_seed(0)
    coarse = torch.randint(40, 200, (3, 1, size // 8 + 1, size // 8 + 1, 3), generator=random, dtype=torch.uint8)
    clips = coarse.repeat_interleave(8, 2).repeat_interleave(8, 3)[:, :, :size, :size].repeat(1, frames, 1, 1, 1)
    for frame in range(frames):
        clips[:, frame, size // 4 : size // 2, size * frame // (2 * frames) :][:, :, : size // 3] = 255
    return clips


def _check(graph: bytes, model: FramesModel, clips: Tensor) -> None:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = cores(), 3
    try:
        session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        found = [torch.from_numpy(session.run(None, {"frames": clip.numpy()})[0]) for clip in clips.split(1)]
    except Exception as error:  # Its errors share no other class.
        raise UserError(f"ONNX Runtime cannot run the graph of {model.card.name}: {error}") from error
    expected = torch.cat([model(clip) for clip in clips.split(1)])
    # The middle one, since a token whose distance is all but the threshold may be masked on one side only.
    error_share = float(((torch.cat(found) - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-3)).median())
    if not error_share <= _TOLERANCE:
        raise UserError(
            f"In ONNX Runtime the logits of {model.card.name} are {error_share:.1%} off, so nothing was written. "
            "Upgrade onnxscript and onnxruntime, or use `tmask-cache export model`."
        )
    log.info(f"On three synthetic clips, ONNX Runtime's logits differ from ours by {error_share:.1e} of their size.")


def _is_our_graph(path: Path) -> bool:
    import onnx

    return any(entry.key == "tmask_cache_format" for entry in onnx.load(path, load_external_data=False).metadata_props)
