"""Paints moving shapes over a backdrop, from far to near."""

import numpy as np
from PIL import Image, ImageDraw

from tmask_cache.demo.camera import PinholeCamera
from tmask_cache.demo.figure import Page, Rod, Shape
from tmask_cache.demo.interior import OVERSAMPLING

# A polygon for each pose (poses, corners, 2), and its grey level.
_Layer = tuple[np.ndarray, float]

_HALF_TURN = np.linspace(-np.pi / 2, np.pi / 2, 7)
# Nested outlines, as (share of the radius, share of the shade), make a rod look round.
_ROUND = ((1.0, 0.68), (0.84, 0.87), (0.58, 1.0))
_FLAT = ((1.0, 1.0),)
_THIN_METRES = 0.03
# Left, bottom, right and top of the blocks of print on a page.
_PRINT = (
    (0.1, 0.78, 0.9, 0.9),
    (0.1, 0.4, 0.45, 0.68),
    *((0.55, y, 0.9, y + 0.03) for y in (0.42, 0.53, 0.64)),
    *((0.1, y, 0.9, y + 0.03) for y in (0.12, 0.25)),
)


def _rod(rod: Rod, camera: PinholeCamera, poses: int) -> tuple[np.ndarray, list[_Layer]]:
    ends, depth = camera.project(np.stack([np.broadcast_to(end, (poses, 3)) for end in (rod.start, rod.end)], axis=1))
    dx, dy = (ends[:, 0] - ends[:, 1]).T
    angles = np.arctan2(dy, dx)[:, None, None] + np.stack([_HALF_TURN, _HALF_TURN + np.pi])
    radius = rod.radius * camera.focal_pixels / depth
    caps = radius[..., None, None] * np.stack([np.cos(angles), np.sin(angles)], axis=-1)
    layers = [
        ((ends[:, :, None] + size * caps).reshape(poses, -1, 2), light * rod.shade)
        for size, light in (_ROUND if rod.radius > _THIN_METRES else _FLAT)
    ]
    return depth.mean(axis=1) + rod.behind_metres, layers


def _page(page: Page, camera: PinholeCamera) -> tuple[np.ndarray, list[_Layer]]:
    def block(left: float, bottom: float, right: float, top: float) -> tuple[np.ndarray, np.ndarray]:
        corners = ((left, bottom), (right, bottom), (right, top), (left, top))
        return camera.project(np.stack([page.corner + u * page.across + v * page.up for u, v in corners], axis=1))

    outline, depth = block(0, 0, 1, 1)
    return depth.mean(axis=1), [(outline, page.shade), *((block(*ink)[0], 0.5 * page.shade) for ink in _PRINT)]


def paint(shapes: list[Shape], poses: int, camera: PinholeCamera, backdrop: np.ndarray) -> np.ndarray:
    """Grey pictures (poses, rows, columns) of the shapes in front of an oversampled backdrop."""
    flat = [_rod(shape, camera, poses) if isinstance(shape, Rod) else _page(shape, camera) for shape in shapes]
    far_to_near = np.argsort([-depth for depth, _ in flat], axis=0, kind="stable").T.tolist()
    # Pillow truncates coordinates, and takes lists much faster than arrays.
    polygons = [
        [(((corners + 0.5) * OVERSAMPLING).reshape(poses, -1).tolist(), int(shade)) for corners, shade in layers]
        for _, layers in flat
    ]
    empty = Image.fromarray(backdrop)
    pictures = []
    for pose, order in enumerate(far_to_near):
        canvas = empty.copy()
        pen = ImageDraw.Draw(canvas)
        for shape in order:
            for corners, shade in polygons[shape]:
                pen.polygon(corners[pose], fill=shade)
        pictures.append(np.asarray(canvas.reduce(OVERSAMPLING)))
    return np.stack(pictures)
