"""Where the cameras are, and how far apart two viewpoints lie."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from tmask_cache.errors import UserError


@dataclass(frozen=True)
class Pose:
    """A camera's centre in metres, and its camera-to-world rotation as a unit quaternion (w, x, y, z)."""

    centre: tuple[float, ...]
    rotation: tuple[float, ...]

    def __post_init__(self) -> None:
        centre, rotation = tuple(map(float, self.centre)), tuple(map(float, self.rotation))
        if len(centre) != 3 or not all(map(math.isfinite, centre)):
            raise ValueError(f"the position is {centre}; expected three finite numbers")
        # Quaternions typed with two or three decimals pass; Euler angles in their place do not.
        if len(rotation) != 4 or not abs(math.hypot(*rotation) - 1) < 0.02:
            raise ValueError(f"the rotation is {rotation}; expected a quaternion of length 1")
        object.__setattr__(self, "centre", centre)
        object.__setattr__(self, "rotation", rotation)

    def to_json(self) -> dict[str, list[float]]:
        return {"centre": list(self.centre), "rotation": list(self.rotation)}

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        return cls(content["centre"], content["rotation"])


def _rotation(quaternions: Any) -> Any:
    from scipy.spatial.transform import Rotation  # Slow to import, and loading a manifest does not need it.

    return Rotation.from_quat(quaternions, scalar_first=True)


def _pose(centre: np.ndarray, rotation: Any) -> Pose:
    return Pose(tuple(centre), rotation.as_quat(canonical=True, scalar_first=True))


def mean_pose(poses: Sequence[Pose]) -> Pose:
    """The mean centre and the chordal mean rotation, for which q and -q are the same."""
    return _pose(np.mean([pose.centre for pose in poses], axis=0), _rotation([pose.rotation for pose in poses]).mean())


def se3_distance(a: Pose, b: Pose) -> float:
    """sqrt(t^2 + theta^2): t between the centres in metres, theta the geodesic angle in radians."""
    theta = (_rotation(a.rotation).inv() * _rotation(b.rotation)).magnitude()
    return math.hypot(math.dist(a.centre, b.centre), theta)


def read_calibration(path: Path) -> Pose:
    """A Drive&Act calibration file, whose extrinsics take world points to the camera."""
    try:
        extrinsics = json.loads(path.read_text(encoding="utf-8-sig"))["extrinsics"]
        given = Pose(
            tuple(extrinsics["translation"][axis] for axis in "xyz"),
            tuple(extrinsics["rotation"][axis] for axis in "wxyz"),
        )
    except (OSError, ValueError, KeyError, TypeError) as error:
        problem = f"there is no {error}" if isinstance(error, KeyError) else error
        raise UserError(
            f"{path}: {problem}. Expected JSON with extrinsics.rotation (w, x, y, z) "
            "and extrinsics.translation (x, y, z)."
        ) from None
    to_world = _rotation(given.rotation).inv()
    return _pose(-to_world.apply(given.centre), to_world)
