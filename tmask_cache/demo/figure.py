"""The synthetic driver: a jointed figure and its six activities, as solid shapes that move in cabin coordinates."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy.spatial.transform import Rotation


@dataclass(frozen=True)
class Rod:
    """A cylinder with round ends; a ball where both ends coincide. Points are (poses, 3), or (3,) if they stay."""

    start: np.ndarray
    end: np.ndarray
    radius: float
    shade: float
    # Shapes are painted from far to near. One that others lie on counts as this much farther away.
    behind_metres: float = 0.0


@dataclass(frozen=True)
class Page:
    """A printed sheet with corners at `corner` plus none, either or both of its edges."""

    corner: np.ndarray
    across: np.ndarray
    up: np.ndarray
    shade: float


Shape = Rod | Page


@dataclass(frozen=True)
class Driver:
    height: float
    girth: float
    seat_offset: np.ndarray
    skin: float
    shirt: float
    hair: float
    tempo: float

    @classmethod
    def drawn(cls, rng: np.random.Generator) -> "Driver":
        return cls(
            height=rng.uniform(0.94, 1.06),
            girth=rng.uniform(0.9, 1.12),
            seat_offset=rng.uniform(-0.02, 0.02, 3),
            skin=rng.uniform(195, 235),
            shirt=rng.uniform(125, 180),
            hair=rng.uniform(22, 55),
            tempo=rng.uniform(0.8, 1.25),
        )


_X, _Y, _Z = np.eye(3)
_HUB = np.array([0, 0.46, 0.27])
_BELT_ANCHOR = np.array([-0.42, -0.22, 0.72])
_BUCKLE = np.array([0.25, 0.10, 0.04])


def _rim(degrees: float) -> np.ndarray:
    """A point of the steering wheel, clockwise from its top."""
    angle = np.radians(degrees)
    return _HUB + 0.165 * (np.sin(angle) * _X + np.cos(angle) * (0.92 * _Z + 0.39 * _Y))


_WHEEL = [
    *(Rod(_rim(angle), _rim(angle + 30), 0.016, 30) for angle in range(0, 360, 30)),
    Rod(_rim(-90), _rim(90), 0.018, 36),
    Rod(_HUB, _HUB + np.array([0, 0.14, -0.06]), 0.045, 58),
]


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def _mix(start: np.ndarray, end: np.ndarray, share: np.ndarray | float) -> np.ndarray:
    return start + share * (end - start)


def _arm(driver: Driver, shoulder: np.ndarray, hand: np.ndarray, outward: np.ndarray) -> list[Shape]:
    """Two bones of one length from shoulder to hand, with the elbow down and out."""
    reach = hand - shoulder
    along, hang = _unit(reach), 0.7 * outward - _Z + 0.3 * _Y
    bend = np.sqrt(np.maximum((0.29 * driver.height) ** 2 - (reach**2).sum(axis=-1, keepdims=True) / 4, 0))
    elbow = shoulder + reach / 2 + bend * _unit(hang - (hang * along).sum(axis=-1, keepdims=True) * along)
    return [
        Rod(shoulder, elbow, 0.050 * driver.girth, 1.08 * driver.shirt),
        Rod(elbow, _mix(elbow, hand, 0.85), 0.035 * driver.girth, 0.96 * driver.skin),
        Rod(_mix(elbow, hand, 0.92), hand, 0.040, driver.skin),
    ]


def _head(driver: Driver, centre: np.ndarray, turn: Rotation) -> list[Shape]:
    def at(x: float, y: float, z: float) -> np.ndarray:
        return centre + turn.apply([x, y, z])

    return [
        Rod(at(0, -0.02, -0.16), at(0, -0.01, -0.08), 0.045, 0.8 * driver.skin, behind_metres=0.04),
        Rod(at(0, -0.030, 0.025), at(0, -0.008, 0.050), 0.092, driver.hair, behind_metres=0.04),
        Rod(at(0, 0.015, -0.030), at(0, 0.016, 0.018), 0.079, driver.skin),
        Rod(at(0, 0.088, 0.005), at(0, 0.100, -0.020), 0.013, 0.92 * driver.skin),
        Rod(at(-0.020, 0.084, -0.058), at(0.020, 0.084, -0.058), 0.006, 95),
        *(Rod(at(x - 0.006, 0.080, 0.02), at(x + 0.006, 0.080, 0.02), 0.009, 40) for x in (-0.033, 0.033)),
    ]


def perform(driver: Driver, activity: str, seconds: np.ndarray, rng: np.random.Generator) -> list[Shape]:
    """The shapes of one performance, posed at each of the evenly spaced times `seconds`."""
    if activity == "unfastening_seat_belt":
        # Played backwards, so that nothing but the order of the frames tells the two apart.
        return perform(driver, "fastening_seat_belt", seconds[::-1], rng)

    def wave(hertz: float) -> np.ndarray:
        return np.sin(2 * np.pi * (hertz * driver.tempo * seconds + rng.random()))[:, None]

    done = (seconds / seconds.max())[:, None] ** driver.tempo
    lean, yaw, nod = 0.012 * wave(0.3), 0.25 * wave(0.25), 0.05 * wave(0.4)
    if activity == "fastening_seat_belt":
        lean, yaw, nod = lean + 0.10 * (done - 0.5), 0.7 - 1.4 * done, nod - 0.4 * done
    elif activity == "drinking":
        sip = np.minimum(0.7 + 0.6 * wave(0.4), 1)
        yaw, nod = 0.3 * yaw, 0.35 * sip
    elif activity == "reading_newspaper":
        yaw, nod = yaw - 0.2, nod - 0.3

    hip = driver.seat_offset + 0.06 * _Z
    chest = hip + driver.height * (0.37 * _Z - 0.04 * _Y) + lean * _X
    head = chest + driver.height * (0.245 * _Z + 0.02 * _Y) + 0.5 * lean * _X
    turn = Rotation.from_euler("ZX", np.hstack([yaw, nod]))
    half = 0.17 * driver.girth * _X
    left_shoulder, right_shoulder = chest - half + 0.03 * _Z, chest + half + 0.03 * _Z
    left, right = _rim(-rng.uniform(55, 85)), _rim(rng.uniform(55, 85))
    belt = [_BELT_ANCHOR, chest + np.array([-0.12, 0.07, 0.09]), chest + np.array([0.02, 0.14, -0.12]), _BUCKLE]
    props: list[Shape] = []

    if activity == "fastening_seat_belt":
        grasp = np.array([-0.22, 0.10, 0.64]) + rng.uniform(-0.02, 0.02, 3)
        right = _mix(grasp, _BUCKLE + 0.06 * _Z, done) + np.sin(np.pi * done) * (0.18 * _Y + 0.05 * _Z)
        left = hip + np.array([-0.16, 0.30, 0.10])
        belt = [_BELT_ANCHOR, _mix(_mix(_BELT_ANCHOR, grasp, 0.5), belt[1], np.sqrt(done)), right]
    elif activity == "drinking":
        spout = _mix(chest + np.array([0.14, 0.24, 0.14]), head + turn.apply([0, 0.10, -0.055]), sip)
        axis = _unit(_mix(-_Z, np.array([0.55, 0.8, 0.35]), sip))
        right = spout + 0.15 * axis + 0.035 * (_X - _Z)
        props = [Rod(spout, spout + 0.06 * axis, 0.018, 200), Rod(spout + 0.09 * axis, spout + 0.25 * axis, 0.044, 255)]
    elif activity == "talking_on_phone":
        ear = head + turn.apply([0.105, 0.04, 0.0])
        right = ear + np.array([0.025, 0.04, -0.11])
        left = chest + np.array([-0.2, 0.28, 0.0]) + 0.07 * wave(0.7) * _Z + 0.05 * wave(0.5) * _X
        props = [Rod(ear + 0.03 * _Z, ear + 0.05 * (_Y - _Z), 0.036, 28, behind_metres=-0.03)]
    elif activity == "reading_newspaper":
        fold = chest + np.array([0.04, 0.29, -0.20]) + 0.025 * wave(0.4) * _Z
        up, opening = 0.27 * _Z + 0.05 * _Y, 0.45 + 0.3 * wave(0.45)
        edges = [0.22 * (side * np.cos(opening) * _X - np.sin(opening) * _Y) for side in (-1, 1)]
        left, right = (fold + 1.05 * edge + 0.4 * up for edge in edges)
        props = [Page(fold, edge, up, shade) for edge, shade in zip(edges, (222, 244), strict=True)]

    body: list[Shape] = [
        Rod(hip + 0.04 * _Z, chest - 0.07 * _Z, 0.145 * driver.girth, driver.shirt, behind_metres=0.16),
        Rod(left_shoulder, right_shoulder, 0.062 * driver.girth, driver.shirt, behind_metres=0.36),
    ]
    for side in (-_X, _X):
        knee = hip + 0.14 * side + 0.42 * _Y
        body.append(Rod(hip + 0.08 * side - 0.05 * _Z, knee, 0.075, 0.6 * driver.shirt, behind_metres=0.25))
        body.append(Rod(knee, knee + 0.2 * _Y - 0.3 * _Z, 0.058, 0.55 * driver.shirt, behind_metres=0.4))
    return [
        *_WHEEL,
        *body,
        *_head(driver, head, turn),
        *_arm(driver, left_shoulder, left, -_X),
        *_arm(driver, right_shoulder, right, _X),
        *(Rod(start, end, 0.022, 42, behind_metres=0.03) for start, end in pairwise(belt)),
        *props,
    ]
