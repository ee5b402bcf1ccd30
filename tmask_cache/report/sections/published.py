"""The T-Mask paper's figures for Drive&Act, quoted beside ours."""

from collections.abc import Iterator

from tmask_cache.report.experiment import METRIC_NAMES, Experiment
from tmask_cache.report.methods import Method, grouped
from tmask_cache.report.render.document import Block, Cell, Heading, Number, Table

_CLASSES = 34
_HOME = "nir_front_top"
# Parameters, then balanced, top-1 and top-5 accuracy on the trained view and across views.
_ACCURACY: dict[str, list[tuple]] = {
    "probes on DINOv2 (Tables II and V)": [
        ("Linear", None, None, None, None, 12.10, 16.97, 51.82),
        ("Attention", None, None, None, None, 15.35, 21.30, 57.52),
        ("Attention + T-Mask", None, None, None, None, 17.65, 22.34, 59.23),
        ("Self-attention", None, None, None, None, 16.67, 22.84, 59.62),
        ("Self-attention + T-Mask", None, None, None, None, 17.85, 22.78, 60.58),
        ("STEP", 2.6, 62.41, 78.55, 96.92, 19.64, 26.28, 57.91),
        ("STEP + T-Mask", 2.6, 64.37, 78.96, 96.61, 20.85, 27.51, 61.34),
    ],
    "probes on CLIP (Tables V and VI)": [
        ("Linear", None, None, None, None, 11.22, 17.14, None),
        ("Attention", None, None, None, None, 16.25, 25.27, None),
        ("Attention + T-Mask", None, None, None, None, 16.44, 25.76, None),
        ("Self-attention", None, None, None, None, 16.38, 25.23, None),
        ("Self-attention + T-Mask", None, None, None, None, 17.41, 25.74, None),
        ("STEP", 2.6, 48.19, 65.47, 93.38, 16.09, 25.25, 61.35),
        ("STEP + T-Mask", 2.6, 47.04, 65.05, 92.15, 16.76, 26.09, 60.89),
    ],
    "adapters and prompts on CLIP (Table V)": [
        ("AIM", 11, 57.18, 70.40, 95.74, 12.82, 21.21, 53.73),
        ("ST-Adapter", 7.1, 58.24, 72.86, 94.76, 17.62, 23.32, 54.36),
        ("M2-CLIP", 14.8, 59.43, 75.85, 96.66, 15.76, 24.52, 55.19),
        ("Vita-CLIP", 28.6, 53.78, 68.65, 94.92, 13.91, 18.95, 49.01),
    ],
    "full fine-tuning (Table V; * taken there from the original papers)": [
        ("I3D*", 12, None, 63.64, None, None, 6.66, None),
        ("Video Swin", 88, 58.98, 72.88, 93.54, 19.38, 26.44, 64.57),
        ("TSM*", 24.3, 62.72, 68.23, None, None, None, None),
        ("MultiFuser*", 115, 59.64, 72.56, None, None, None, None),
    ],
}
_VIEWS = [
    ("nir_front_top", None, 78.55, 78.96),
    ("nir_face", 1.257, 31.02, 32.17),
    ("nir_left_top", 1.817, 26.97, 27.45),
    ("nir_right_top", 1.864, 24.73, 25.98),
    ("nir_back", 3.275, 17.29, 19.47),
]
_COMMON_AND_RARE = [
    ("ST-Adapter", 77.98, 46.18, 26.15, 8.59, None),
    ("AIM", 74.31, 50.00, 23.92, 7.01, None),
    ("Vita-CLIP", 74.07, 40.45, 20.56, 10.57, 0.0601),
    ("M2-CLIP", 81.89, 50.63, 27.34, 9.98, 0.0580),
    ("Raw DINOv2", None, None, None, None, 0.2369),
    ("STEP", 84.16, 49.36, 28.15, 14.95, 0.0467),
    ("STEP + T-Mask", 83.61, 54.78, 29.19, 16.31, 0.0432),
]
_ABLATIONS = [
    ("no mask", 0, 62.41, 78.55, 19.64, 26.28),
    ("random mask", 20, 61.71, 78.14, 19.30, 25.80),
    ("tau 0.10", None, 62.83, 78.34, 19.68, 25.38),
    ("tau 0.15", None, 63.10, 78.50, 18.86, 25.58),
    ("tau 0.20", 18.96, 64.37, 78.96, 20.85, 27.51),
    ("tau 0.25", None, 63.79, 78.81, 19.65, 25.96),
    ("tau 0.30", None, 63.03, 78.45, 19.03, 26.07),
]
_SCOPES = ("Trained view", "Cross-view")


def _quoted(row: tuple, *digits: int) -> list[Cell]:
    return [row[0], *(v if v is None else Number(v, digits=d) for v, d in zip(row[1:], digits, strict=True))]


def _counterpart(method: Method) -> tuple[str, str] | None:
    """The group and the name of the quoted row that has this method on this family of backbones."""
    name, backbone = method.name.partition(" (")[0], method.facts["backbone"].lower()
    for group, rows in _ACCURACY.items():
        family = group.partition(" on ")[2].partition(" ")[0].lower()
        for row in rows:
            if row[0].rstrip("*") == name and family in backbone and method.first.kind in ("probe", "finetuned"):
                return group, row[0]
    return None


def published_section(experiment: Experiment) -> Iterator[Block]:
    """Only for the paper's own task. The synthetic cabin has Drive&Act's layout, but not its classes."""
    if (experiment.manifest.kind, experiment.task, experiment.train_views) != ("driveact", "midlevel", [_HOME]):
        return
    if max(len(method.first.classes) for method in experiment.methods) != _CLASSES:
        return
    yield (
        "Rows marked as quoted are copied from the paper “T-Mask: Temporal Masking for Probing Foundation Models "
        "across Camera Views in Driver Monitoring”, and were not measured here. The paper names neither its split nor "
        "all the views in its cross-view mean, so the two are not like for like."
    )
    scopes = experiment.trained, experiment.cross

    def measured(method: Method) -> list[Cell]:
        count = method.first.trainable_parameters
        scores = (experiment.accuracy(method.runs, scope, metric) for scope in scopes for metric in METRIC_NAMES)
        millions = None if count is None else Number(count / 1e6, digits=2)
        return [f"Measured here: {method.setup}", method.name, millions, *scores]

    ours, paired = grouped(experiment.headline, _counterpart), list[list[Cell]]()
    for group, quoted in _ACCURACY.items():
        for row in quoted:
            paired += [[f"Quoted: {group}", *_quoted(row, 1, *[2] * 6)], *map(measured, ours.get((group, row[0]), []))]
    yield Table(
        "published",
        "Our figures and the paper's",
        "In percent, with trained parameters. Each of our rows follows the paper's for its method, and those without "
        "one come last. The paper's Table II gives 61.36 for the cross-view top-5 of STEP + T-Mask on DINOv2.",
        ["Source", "Method", "Parameters, M", *((scope, name) for scope in _SCOPES for name in METRIC_NAMES.values())],
        [*paired, *map(measured, ours.get(None, []))],
    )
    others: list[tuple[str, str, str, list[Heading], list[list[Cell]]]] = [
        (
            "views",
            "top-1 by view",
            "Table I",
            ["View", "SE(3)", "STEP", "STEP + T-Mask"],
            [_quoted(row, 3, 2, 2) for row in _VIEWS],
        ),
        (
            "common-rare",
            "common and rare classes, and silhouette scores",
            "Tables III and IV",
            ["Method", *((scope, kind) for scope in _SCOPES for kind in ("Common", "Rare")), "Silhouette by view"],
            [_quoted(row, 2, 2, 2, 2, 4) for row in _COMMON_AND_RARE],
        ),
        (
            "ablations",
            "thresholds and masks for STEP on DINOv2",
            "Tables VII and VIII",
            ["Mask", "Masked %", *((scope, name) for scope in _SCOPES for name in ("Balanced", "Top-1"))],
            [_quoted(row, *[2] * 5) for row in _ABLATIONS],
        ),
    ]
    for name, title, source, columns, rows in others:
        marked = [[f"Quoted: {source}", *row] for row in rows]
        yield Table(
            f"published-{name}", f"Quoted: {title}", "Not measured here.", ["Source", *columns], marked, folded=True
        )
