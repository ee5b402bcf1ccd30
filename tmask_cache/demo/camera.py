"""The synthetic cabin's six pinhole cameras.

Cabin coordinates are metres from the driver's hip: x to the driver's right, y forward, z up.
A camera's are x right, y down, z forward; its pixel (0, 0) is the centre of the top left pixel.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

WIDTH, HEIGHT = 160, 128
PRINCIPAL_POINT = np.array([WIDTH - 1, HEIGHT - 1]) / 2
NEAREST_METRES = 0.1


@dataclass(frozen=True)
class PinholeCamera:
    folder: str
    suffix: str
    centre: np.ndarray
    rotation: np.ndarray  # cabin to camera
    focal_pixels: float
    noise_levels: float

    def project(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Pixels (..., 2) and depths (...) of cabin points (..., 3)."""
        seen = (points - self.centre) @ self.rotation.T
        depth = np.maximum(seen[..., 2], NEAREST_METRES)
        return self.focal_pixels * seen[..., :2] / depth[..., None] + PRINCIPAL_POINT, depth

    def rays(self, pixels: np.ndarray) -> np.ndarray:
        """Unit directions (..., 3), in the cabin, through pixels (..., 2)."""
        flat = (pixels - PRINCIPAL_POINT) / self.focal_pixels
        rays = np.concatenate([flat, np.ones_like(flat[..., :1])], axis=-1) @ self.rotation
        return rays / np.linalg.norm(rays, axis=-1, keepdims=True)

    def nudged(self, rng: np.random.Generator) -> "PinholeCamera":
        """Turned a little on its mount, as between two recordings."""
        turn = Rotation.from_rotvec(rng.uniform(-1.2, 1.2, 3), degrees=True)
        return replace(self, rotation=turn.as_matrix() @ self.rotation)

    def calibration(self, world: "PinholeCamera") -> dict[str, Any]:
        """Drive&Act's calibration record, whose extrinsics take points from the frame of `world` to this camera's."""
        quaternion = Rotation.from_matrix(self.rotation @ world.rotation.T).as_quat(canonical=True)
        translation = self.rotation @ (world.centre - self.centre)
        return {
            "intrinsics": {
                "focallength": {"fx": self.focal_pixels, "fy": self.focal_pixels},
                "principal_point": dict(zip(("cx", "cy"), PRINCIPAL_POINT.tolist(), strict=True)),
                "img_size": {"width": WIDTH, "height": HEIGHT},
                "distortion": dict.fromkeys(("k1", "k2", "k3", "p1", "p2"), 0.0),
            },
            "extrinsics": {
                "rotation": dict(zip("xyzw", quaternion.tolist(), strict=True)),
                "translation": dict(zip("xyz", translation.tolist(), strict=True)),
            },
        }


def _aimed(
    folder: str, suffix: str, centre: list[float], target: list[float], focal_pixels: float, noise_levels: float = 2.0
) -> PinholeCamera:
    forward = np.subtract(target, centre)
    right = np.cross(forward, [0, 0, 1])
    axes = np.stack([right, np.cross(forward, right), forward])
    rotation = axes / np.linalg.norm(axes, axis=1, keepdims=True)
    return PinholeCamera(folder, suffix, np.array(centre), rotation, focal_pixels, noise_levels)


# The first camera's frame is the world of the calibration files.
CAMERAS = (
    _aimed("inner_mirror", "ids_1", [0.38, 0.78, 0.80], [0.02, 0.08, 0.45], 122.0),
    _aimed("a_column_co_driver", "ids_2", [1.02, 0.74, 0.68], [0.02, 0.10, 0.44], 168.0),
    _aimed("ceiling", "ids_3", [0.60, -0.04, 0.98], [0.00, 0.14, 0.47], 108.0),
    _aimed("steering_wheel", "ids_4", [0.00, 0.72, 0.58], [0.02, 0.00, 0.49], 112.0),
    _aimed("a_column_driver", "ids_5", [-0.38, 0.72, 0.70], [0.03, 0.08, 0.45], 112.0),
    _aimed("kinect_ir", "kinect_ir", [0.86, 0.90, 0.88], [0.04, 0.08, 0.42], 152.0, noise_levels=3.0),
)
