import json
import math

import numpy as np
import pytest

from tests.manifest.datasets import imported, said, write
from tmask_cache.errors import UserError
from tmask_cache.manifest.poses import Pose, mean_pose, se3_distance

CLIPS = "video,label,view,part\na.mp4,x,front,train\nb.mp4,x,side,train\n"


def turned(degrees, centre=(0, 0, 0)):
    half = math.radians(degrees) / 2
    return Pose(centre, (math.cos(half), 0, 0, math.sin(half)))


def test_distance_joins_metres_and_the_shorter_angle():
    assert se3_distance(turned(0), turned(0, (3, 4, 0))) == pytest.approx(5)
    assert se3_distance(turned(10), turned(280, (0, 0, 2))) == pytest.approx(math.hypot(2, math.pi / 2))


def test_distance_agrees_with_the_quaternion_formula():
    rng = np.random.default_rng(0)
    for _ in range(50):
        centres, turns = rng.normal(size=(2, 3)), rng.normal(size=(2, 4))
        turns /= np.linalg.norm(turns, axis=1, keepdims=True)
        a, b = map(Pose, centres, turns)
        expected = math.hypot(np.linalg.norm(centres[0] - centres[1]), 2 * math.acos(abs(turns[0] @ turns[1])))
        assert se3_distance(a, b) == pytest.approx(expected)
        assert Pose.from_json(json.loads(json.dumps(a.to_json()))) == a


def test_the_mean_of_turns_on_both_sides_of_a_half_turn_is_the_half_turn():
    mean = mean_pose([turned(170), turned(-170, (2, 0, 0))])
    assert se3_distance(mean, turned(180, (1, 0, 0))) == pytest.approx(0, abs=1e-7)


def test_a_table_of_poses_may_lack_views_and_name_others(tmp_path):
    poses = write(tmp_path / "mine.csv", "View;X;Y;Z;qw;qx;qy;qz\nfront;-0,5;0;1e-1;1;0;0;0\nSide;0;0;0;1;0;0;0\n")
    manifest = imported(tmp_path, CLIPS, poses=poses)
    assert manifest.poses == {"front": Pose((-0.5, 0, 0.1), (1, 0, 0, 0))}
    assert "views without clips: 'Side'" in said(manifest)


@pytest.mark.parametrize(("row", "message"), [("0,0,0,0,90,0,0", "length 1"), ("0,,0,1,0,0,0", "column 'y'")])
def test_a_bad_pose_is_refused(tmp_path, row, message):
    write(tmp_path / "poses.csv", f"view,x,y,z,qw,qx,qy,qz\nfront,{row}\n")
    with pytest.raises(UserError, match=f"row 2.*{message}"):
        imported(tmp_path, CLIPS)
