"""SLAM on rendered sequences: loops, maps, relocalisation and look-alike places."""

import json
import zipfile
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from corr_ros import Failure, Frame, Odometry, PipelineConfig, Slam
from corr_ros.benchmarks.odometry_run import get_ground_truth
from corr_ros.cli.main import main
from corr_ros.core.config import update_config
from corr_ros.errors import FileFormatError, InputError, SettingError
from corr_ros.geometry.similarities import remove_scales
from corr_ros.io.bags.writer import write_bag
from corr_ros.io.formats.trajectories import read_trajectory
from corr_ros.metrics.trajectory import Trajectory
from corr_ros.metrics.trajectory_score import score_trajectory
from corr_ros.pipelines.slam import load_map
from corr_ros.simulation.loops import create_corridor_sequence
from corr_ros.simulation.render import create_pinhole_camera
from corr_ros.simulation.rigs import create_gallery_sequence
from corr_ros.slam import loop_closer
from corr_ros.slam.appearance_check import has_changed_region, has_coverage

CAMERA = create_pinhole_camera((320, 240))
WALK = replace(create_gallery_sequence(72, "rgbd"), camera=CAMERA, rate_hz=4.0)
GROUND_TRUTH = get_ground_truth(WALK)
TRUE_POSES = np.linalg.solve(GROUND_TRUTH.world_from_camera[0], GROUND_TRUTH.world_from_camera)
CONFIG = update_config(PipelineConfig(), {"odometry.landmarks": 300})


@cache
def render_walk():
    return list(WALK)


def restamp(frames, first_index=1000):
    views = (
        replace(f.view, stamp_ns=WALK.get_stamp_ns(first_index + i)) for i, f in enumerate(frames)
    )
    return [replace(frame, view=view) for frame, view in zip(frames, views, strict=True)]


def run_slam(frames, settings=(), map_path=None):
    slam = Slam(update_config(CONFIG, dict(settings)), map_path)
    poses = [slam.step(frame).pose for frame in frames]
    slam.close()
    return slam, [pose for pose in poses if pose]


def compute_ate_m(trajectory):
    return score_trajectory(trajectory, GROUND_TRUTH, GROUND_TRUTH.stamps_ns).metrics["ate_m"]


@pytest.fixture(scope="module")
def lap(tmp_path_factory):
    """The finished `Slam` of the walk, its odometry's poses, and the path of its map."""
    slam, poses = run_slam(render_walk())
    slam.save_map(path := tmp_path_factory.mktemp("slam") / "map")
    return slam, poses, path


@pytest.mark.parametrize("sensor", ["rgbd", "mono"])
def test_loop_closure_improves_on_the_odometry(lap, sensor):
    slam, poses = (
        lap[:2] if sensor == "rgbd" else run_slam(render_walk(), {"odometry.mode": sensor})
    )
    stamps_ns = [pose.view.stamp_ns for pose in poses]
    odometry = Trajectory(
        np.array(stamps_ns), np.array([p.world_from_camera for p in poses]), sensor != "mono"
    )
    trajectory = slam.compute_trajectory()
    assert trajectory.stamps_ns.tolist() == stamps_ns and trajectory.is_metric == odometry.is_metric
    assert compute_ate_m(trajectory) < compute_ate_m(odometry) + 1e-9
    graph = slam.backend.map.graph
    keyframes = Trajectory(graph.nodes["stamp_ns"], remove_scales(graph.poses), odometry.is_metric)
    assert graph.edges["is_loop"].any()
    assert compute_ate_m(keyframes) < 0.8 * compute_ate_m(odometry)


def test_slam_leaves_the_odometry_unchanged(lap):
    odometry = Odometry(CONFIG)
    poses = [odometry.step(frame).pose for frame in render_walk()[:15]]
    assert np.array_equal(poses[-1].world_from_camera, lap[1][14].world_from_camera)


@pytest.mark.parametrize("mode", ["extend", "localise"])
def test_loaded_map_gives_poses_in_its_frame_from_the_first_frame(lap, mode):
    slam = Slam(update_config(CONFIG, {"slam.mode": mode}), lap[2])
    for index, frame in enumerate(restamp(render_walk()[30:36]), 30):
        slam.step(frame)
        assert slam.map_from_camera == pytest.approx(TRUE_POSES[index], abs=0.02)
    assert slam.compute_trajectory().world_from_camera == pytest.approx(TRUE_POSES[30:36], abs=0.02)


def test_monocular_segment_takes_the_scale_of_the_map(lap):
    settings = {"slam.mode": "localise", "odometry.mode": "mono"}
    slam = run_slam(restamp(render_walk()[30:38]), settings, lap[2])[0]
    assert slam.compute_trajectory().world_from_camera[-4:] == pytest.approx(
        TRUE_POSES[34:38], abs=0.03
    )


def test_map_of_format_version_1_relocalises():
    slam = Slam(map_path=Path(__file__).parents[1] / "fixtures" / "slam_map_v1")
    assert slam.relocalise(render_walk()[1]) == pytest.approx(TRUE_POSES[1], abs=0.03)


def test_image_of_another_camera_is_relocalised(lap):
    frame = replace(WALK, camera=create_pinhole_camera((400, 280), 60), sensor="mono")[21]
    assert lap[0].relocalise(frame) == pytest.approx(TRUE_POSES[21], abs=0.03)
    assert isinstance(lap[0].relocalise(Frame(np.zeros_like(frame.image), frame.view)), Failure)


def test_position_hint_selects_between_identical_places(lap):
    slam, frame = Slam(CONFIG, lap[2]), render_walk()[21]
    keyframe_map = slam.backend.map
    copies, store = keyframe_map.graph.nodes.copy(), keyframe_map.store
    for keyframe_id in copies["keyframe_id"].tolist():
        data = store.read_data(keyframe_id)
        keyframe_map.add_keyframe_data(keyframe_id + 1000, store.views[keyframe_id], data)
    copies["keyframe_id"] += 1000
    copies["map_from_camera"][:, 0, 3] += 20
    keyframe_map.graph.nodes = np.concatenate([keyframe_map.graph.nodes, copies])
    assert isinstance(slam.relocalise(frame), Failure)
    for position in TRUE_POSES[21, :3, 3] + [[0, 0, 0], [20, 0, 0]]:
        slam.set_position_hint(position + 0.5)
        assert slam.relocalise(frame)[:3, 3] == pytest.approx(position, abs=0.03)


def test_segment_joins_the_map_after_a_reset():
    frames, slam = restamp(render_walk()[:12] + render_walk()[3:8]), Slam(CONFIG)
    for index, frame in enumerate(frames):
        if index == 12:
            slam.reset()
        slam.step(frame)
    assert slam.compute_trajectory().world_from_camera[12:] == pytest.approx(
        TRUE_POSES[3:8], abs=0.02
    )


def test_unconnected_component_is_outside_the_map_frame_until_it_is_linked(tmp_path):
    frames, slam = restamp(render_walk()[:2] + render_walk()[20:30]), Slam(CONFIG)
    for index, frame in enumerate(frames):
        if index == 2:
            slam.reset()
        slam.step(frame)
    slam.save_map(tmp_path / "map")
    assert slam.map_from_camera is not None  # the larger component defines the map frame
    loaded = Slam(CONFIG, tmp_path / "map")
    assert isinstance(loaded.relocalise(render_walk()[0]), Failure)
    map_from_first = loaded.relocalise(render_walk()[25]) @ np.linalg.inv(TRUE_POSES[25])
    for frame in restamp(render_walk()[20::-2]):
        loaded.step(frame)
    loaded.compute_trajectory()
    assert len(set(loaded.backend.map.graph.nodes["component_id"])) == 1
    assert loaded.relocalise(render_walk()[0]) == pytest.approx(map_from_first, abs=0.05)


def test_map_does_not_grow_in_a_mapped_area(lap, tmp_path, monkeypatch):
    monkeypatch.setattr(loop_closer, "_MAX_REDUNDANT_COUNT", 8)
    slam = run_slam(restamp(render_walk()[5:30]), map_path=lap[2])[0]
    slam.save_map(tmp_path / "map")
    assert (tmp_path / "map").stat().st_size < 1.01 * lap[2].stat().st_size
    assert (~slam.backend.map.graph.nodes["is_fixed"]).sum() < 8
    assert slam.compute_trajectory().world_from_camera == pytest.approx(TRUE_POSES[5:30], abs=0.02)


def test_live_slam_builds_the_same_map():
    graphs = []
    for is_live in (False, True):
        slam = Slam(CONFIG, is_live=is_live)
        for frame in render_walk()[:12]:
            slam.step(frame)
        slam.compute_point_cloud()
        graphs.append(slam.backend.map.graph)
    assert graphs[0].poses == pytest.approx(graphs[1].poses)


def test_look_alike_corridor_is_not_localised():
    corridor = replace(create_corridor_sequence(2), camera=CAMERA)
    slam = run_slam(corridor[index] for index in range(0, len(corridor), 2))[0]
    assert not slam.backend.map.graph.edges["is_loop"].any()
    assert isinstance(slam.relocalise(corridor[21]), np.ndarray)
    other = replace(create_corridor_sequence(2, "mono", poster_seed=1), camera=CAMERA)
    assert all(isinstance(slam.relocalise(other[i]), Failure) for i in range(1, len(other), 12))


def test_clustered_misses_reject_a_place_but_scattered_ones_do_not():
    rng = np.random.default_rng(0)
    xy = rng.random((500, 2))
    is_outside_poster, is_sharp = np.abs(xy - 0.5).max(axis=1) > 0.08, rng.random(500) > 0.15
    assert not has_changed_region(xy, is_sharp, is_sharp, is_confirmed=False)
    assert has_changed_region(xy, is_outside_poster, is_outside_poster, is_confirmed=False)
    assert not has_changed_region(xy, is_outside_poster, is_outside_poster, is_confirmed=True)


def test_small_overlap_does_not_identify_a_place():
    xy, is_inlier = np.random.default_rng(0).random((200, 2)), np.ones(200, bool)
    assert has_coverage(xy, is_inlier) and not has_coverage(xy * 0.5, is_inlier)


def test_replay_writes_a_map_and_omits_frames_outside_a_loaded_one(tmp_path, capsys):
    def replay(name, frames, *options):
        write_bag(tmp_path / f"{name}_bag", frames)
        arguments = [str(tmp_path / f"{name}_bag"), "-o", str(tmp_path / name), "--odometry-only"]
        assert main(["replay", *arguments, *options]) == 0
        return tmp_path / name

    first = replay("first", render_walk()[:6], "--slam")
    assert len(read_trajectory(first / "slam_trajectory.tum")) == 6
    assert (first / "slam_cloud.ply").read_bytes().startswith(b"ply\n")
    other = [replace(create_corridor_sequence(1), camera=CAMERA)[i] for i in range(3)]
    second = replay("second", other, "--load-map", str(first / "slam_map"))
    assert json.loads((second / "summary.json").read_text())["slam"]["poses"] == 0
    assert "no frame was localised" in capsys.readouterr().err


def test_damaged_map_is_rejected_or_loads_unchanged(lap, tmp_path):
    content, path, rng = lap[2].read_bytes(), tmp_path / "map", np.random.default_rng(0)
    for damaged in (b"", b"not a map", content[:-100], content[:1000] + bytes(9) + content[1009:]):
        path.write_bytes(damaged)
        with pytest.raises(FileFormatError, match=r"damaged|not a corr_ros map"):
            load_map(path)
    for offset in rng.integers(len(content) - 3000, len(content), 12):  # in the ZIP directory
        path.write_bytes(content[:offset] + bytes([content[offset] ^ 255]) + content[offset + 1 :])
        try:
            assert np.array_equal(load_map(path).graph.poses, load_map(lap[2]).graph.poses)
        except FileFormatError as error:
            assert "damaged" in str(error)


def test_untracked_recording_gives_an_empty_map_that_is_rejected(tmp_path):
    frame = render_walk()[0]
    slam = run_slam([replace(frame, image=np.zeros_like(frame.image))])[0]
    slam.save_map(tmp_path / "map")
    assert not len(slam.compute_trajectory()) and not len(slam.compute_point_cloud())
    with pytest.raises(FileFormatError, match="no keyframes"):
        load_map(tmp_path / "map")
    with pytest.raises(InputError, match="does not replace"):
        slam.save_map(tmp_path / "map")


def test_newer_map_version_is_rejected(tmp_path):
    with zipfile.ZipFile(tmp_path / "map", "w") as archive:
        archive.writestr("map.json", json.dumps({"format": "corr_ros.map", "version": 2}))
    with pytest.raises(FileFormatError, match="upgrade"):
        load_map(tmp_path / "map")


def test_save_replaces_no_other_file_and_localise_mode_needs_a_map(lap, tmp_path):
    (tmp_path / "notes").write_text("notes")
    with pytest.raises(InputError, match="not a corr_ros map"):
        lap[0].save_map(tmp_path / "notes")
    with pytest.raises(SettingError, match="no map is loaded"):
        Slam(update_config(CONFIG, {"slam.mode": "localise"}))
