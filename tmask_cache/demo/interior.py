"""The empty synthetic cabin as each camera sees it: ray-cast, and lit from the camera as by an infrared lamp."""

from dataclasses import replace

import numpy as np
from scipy.ndimage import map_coordinates

from tmask_cache.demo.camera import HEIGHT, WIDTH, PinholeCamera

# Pictures are drawn this many times larger and then reduced, which smooths their edges.
OVERSAMPLING = 2

_WALLS = np.array([[-0.46, -1.45, -0.30], [1.16, 1.10, 1.04]])
# Opposite corners of boxes that cut the windows out of the walls.
_WINDOWS = np.array(
    [
        [[-1.0, -0.14, 0.46], [2.0, 0.80, 0.90]],
        [[-1.0, -1.15, 0.48], [2.0, -0.34, 0.88]],
        [[-0.25, -2.0, 0.58], [0.95, -1.30, 0.92]],
        [[-0.36, 1.00, 0.44], [1.06, 2.00, 0.95]],
    ]
)

# Centre, half-axes, shade and depth of the ribs.
_Ellipsoid = tuple[list[float], list[float], float, float]


def _seat(x: float, y: float) -> list[_Ellipsoid]:
    return [
        ([x, y - 0.24, 0.24], [0.26, 0.09, 0.42], 88, 0.16),
        ([x - 0.23, y - 0.19, 0.20], [0.07, 0.11, 0.35], 66, 0),
        ([x + 0.23, y - 0.19, 0.20], [0.07, 0.11, 0.35], 66, 0),
        ([x, y - 0.25, 0.73], [0.14, 0.07, 0.11], 74, 0),
        ([x, y + 0.10, -0.12], [0.29, 0.36, 0.10], 82, 0.16),
    ]


_FURNITURE: list[_Ellipsoid] = [
    *_seat(0, 0),
    *_seat(0.72, 0),
    *_seat(0, -1.0),
    *_seat(0.72, -1.0),
    ([0.36, 0.15, -0.14], [0.09, 0.70, 0.15], 58, 0),  # centre console
    ([0.36, 0.42, 0.06], [0.03, 0.03, 0.06], 170, 0),  # gear lever
    ([0.35, 0.88, 0.16], [1.10, 0.24, 0.24], 62, 0.1),  # dashboard
    ([-0.46, 0.25, 0.16], [0.08, 0.36, 0.04], 120, 0),  # arm rests
    ([1.16, 0.25, 0.16], [0.08, 0.36, 0.04], 120, 0),
    ([-0.46, 0.50, 0.32], [0.02, 0.08, 0.02], 215, 0),  # door handles
    ([1.16, 0.50, 0.32], [0.02, 0.08, 0.02], 215, 0),
]


def _blotches(points: np.ndarray, per_metre: float) -> np.ndarray:
    """A texture in [-1, 1] that is fixed to the cabin, so all cameras see the same one."""
    lattice = np.random.default_rng(0).uniform(-1, 1, (32, 32, 32))
    return map_coordinates(lattice, points.T * per_metre, order=1, mode="grid-wrap")


def _cast(origin: np.ndarray, rays: np.ndarray) -> np.ndarray:
    """The grey level seen along each of the unit rays (rays, 3)."""
    to_walls = np.abs(np.where(rays > 0, _WALLS[1], _WALLS[0]) - origin) / np.maximum(np.abs(rays), 1e-9)
    wall, distance = to_walls.argmin(axis=1), to_walls.min(axis=1)
    facing = np.abs(rays[np.arange(len(rays)), wall])
    points = origin + distance[:, None] * rays
    window = ((points[:, None] > _WINDOWS[:, 0]) & (points[:, None] < _WINDOWS[:, 1])).all(axis=2).any(axis=1)
    shade = np.select([points[:, 2] > 0.43, points[:, 2] > 0.39, points[:, 2] > -0.29], [112.0, 45.0, 78.0], 40.0)
    ribs = np.zeros(len(rays))
    for centre, half_axes, own_shade, own_ribs in _FURNITURE:
        # Divided by its half-axes, an ellipsoid is the unit sphere.
        start, step = (origin - centre) / half_axes, rays / half_axes
        a, b = np.einsum("ij,ij->i", step, step), step @ start
        discriminant = b * b - a * (start @ start - 1)
        entry = (-b - np.sqrt(np.maximum(discriminant, 0))) / a
        hit = (discriminant > 0) & (entry > 0) & (entry < distance)
        normals = (start + entry[hit, None] * step[hit]) / half_axes
        facing[hit] = np.abs((normals * rays[hit]).sum(axis=1)) / np.linalg.norm(normals, axis=1)
        distance[hit], shade[hit], ribs[hit], window[hit] = entry[hit], own_shade, own_ribs, False
    points = origin + distance[:, None] * rays
    texture = 1 + 0.10 * _blotches(points, 55) + 0.10 * _blotches(points, 8) + ribs * np.sin(95 * points[:, 0])
    inside = shade * texture * (0.35 + 0.65 * facing) * 1.9 / (1 + 0.6 * distance)
    treeline = np.clip(0.5 + 14 * (points[:, 2] - 0.66 + 0.15 * _blotches(points, 7)), 0, 1)
    outside = treeline * 178 + (1 - treeline) * (112 + 34 * _blotches(points, 28))
    return np.where(window, outside, inside)


def _canvas_pixels() -> np.ndarray:
    """Where each pixel of the oversampled picture lies in the final one: (rows, columns, 2)."""
    grid = np.meshgrid(np.arange(WIDTH * OVERSAMPLING), np.arange(HEIGHT * OVERSAMPLING))
    return (np.stack(grid, axis=-1) + 0.5) / OVERSAMPLING - 0.5


class Backdrop:
    """What can be seen from one mount. It is cast once, wider than the camera sees, and serves every recording."""

    def __init__(self, mount: PinholeCamera) -> None:
        self._wide = replace(mount, focal_pixels=0.85 * mount.focal_pixels)
        rays = self._wide.rays(_canvas_pixels())
        self._picture = _cast(mount.centre, rays.reshape(-1, 3)).reshape(rays.shape[:2])

    def seen_by(self, camera: PinholeCamera) -> np.ndarray:
        """The oversampled picture of a camera that was turned a little on this mount."""
        pixels, _ = self._wide.project(camera.centre + camera.rays(_canvas_pixels()))
        columns, rows = np.moveaxis((pixels + 0.5) * OVERSAMPLING - 0.5, -1, 0)
        picture = map_coordinates(self._picture, [rows, columns], order=1, mode="nearest")
        return picture.clip(0, 255).astype(np.uint8)
