"""Pose graph optimisation, drift bounds and merging, on a synthetic circle."""

import numpy as np
import pytest

from corr_ros.core.keyframes import SegmentState
from corr_ros.geometry.similarities import (
    compute_adjoints,
    compute_scales,
    compute_tangents,
    create_similarities,
)
from corr_ros.slam.graph_optimisation import optimise_graph
from corr_ros.slam.pose_graph import NODE_DTYPE, PoseGraph, ShortestPaths
from corr_ros.slam.trajectory import Anchor, TrajectoryLog

NODE_COUNT = 60
STEP = create_similarities(np.array([1.0, 0, 0, 0, 0, 2 * np.pi / NODE_COUNT, 0]))
TRUE_POSES = np.array([np.linalg.matrix_power(STEP, i) for i in range(NODE_COUNT)])
ALL_NODES = np.ones(NODE_COUNT, bool)


def create_drifting_graph(bias, is_metric=True):
    """Return the chain whose every odometry edge has the error `bias`, a tangent vector."""
    graph, step = (
        PoseGraph(np.zeros(NODE_COUNT, NODE_DTYPE)),
        STEP @ create_similarities(np.array(bias)),
    )
    graph.nodes["keyframe_id"], graph.nodes["scene_depth"] = np.arange(NODE_COUNT), 5
    graph.nodes["is_metric"] = is_metric
    graph.poses[:] = [np.linalg.matrix_power(step, i) for i in range(NODE_COUNT)]
    for i in range(1, NODE_COUNT):
        graph.add_edge((i - 1, i), step, 1e-3)
    return graph


def close_loop(graph):
    graph.add_edge((0, NODE_COUNT - 1), TRUE_POSES[-1], 1e-4, True, True)
    optimise_graph(graph, ALL_NODES, len(graph.edges) - 1)


def compute_max_error(graph):
    return np.linalg.norm(graph.poses[:, :3, 3] - TRUE_POSES[:, :3, 3], axis=1).max()


def test_tangents_invert_similarities_and_adjoints_transport_them():
    tangents = np.random.default_rng(0).normal(0, 0.7, (20, 7))
    poses, small = create_similarities(tangents), 1e-6 * tangents[::-1]
    assert compute_tangents(poses) == pytest.approx(tangents)
    transported = compute_tangents(poses @ create_similarities(small) @ np.linalg.inv(poses))
    assert transported == pytest.approx(
        np.einsum("nij,nj->ni", compute_adjoints(poses), small), abs=1e-9
    )


@pytest.mark.parametrize(("log_scale", "is_metric"), [(0.0, True), (0.004, False)])
def test_loop_removes_the_drift(log_scale, is_metric):
    graph = create_drifting_graph([0, 0, 0, 0, 0, 0.003, log_scale], is_metric)
    assert compute_max_error(graph) > 1
    close_loop(graph)
    assert compute_max_error(graph) < 0.03
    assert compute_scales(graph.poses) == pytest.approx(1, abs=1e-9 if is_metric else 0.01)


def test_false_link_has_no_effect():
    graph = create_drifting_graph([0, 0, 0, 0, 0, 0.003, 0])
    graph.add_edge((10, 40), np.eye(4), 1e-3, True, True)
    close_loop(graph)
    assert compute_max_error(graph) < 0.1


def test_gravity_removes_tilt_that_the_loop_cannot_observe():
    errors = []
    for gravity in ([0, 0, 0], [0, 0, -1]):
        graph = create_drifting_graph([0, 0, 0, 0.002, 0, 0, 0])
        graph.nodes["gravity_direction"] = gravity
        optimise_graph(graph, ALL_NODES)
        errors.append(np.std(graph.poses[:, 2, :2]))
    assert errors[1] < errors[0] / 2


def test_fixed_nodes_do_not_move():
    graph = create_drifting_graph([0, 0, 0, 0, 0, 0.003, 0])
    graph.nodes["is_fixed"][:20], before = True, graph.poses.copy()
    close_loop(graph)
    assert np.array_equal(graph.poses[:20], before[:20])
    assert graph.poses[-1] == pytest.approx(TRUE_POSES[-1], abs=0.01)


@pytest.mark.parametrize(("position_noise", "is_corrected"), [(0.001, True), (1.0, False)])
def test_trajectory_is_corrected_only_beyond_the_tracking_noise(position_noise, is_corrected):
    graph, log = create_drifting_graph([0, 0, 0, 0, 0, 0.003, 0]), TrajectoryLog()
    odometry_poses = graph.poses.copy()
    for index, pose in enumerate(odometry_poses):
        log.add_frame(SegmentState(0, np.eye(4)), index, pose)
        log.add_anchor(0, Anchor(index, index, np.linalg.inv([pose, pose]), position_noise))
    close_loop(graph)
    expected = graph.poses if is_corrected else odometry_poses
    assert log.compute_trajectory(graph).world_from_camera == pytest.approx(expected, abs=1e-9)


def test_drift_bound_contains_the_drift_but_not_the_next_corridor_bay():
    graph = create_drifting_graph([0, 0, 0, 0, 0, 0.001, 0])
    paths = ShortestPaths(graph, NODE_COUNT - 1)
    assert paths.compute_drift_bound(0).contains(graph.poses[-1], TRUE_POSES[-1], True)
    assert not paths.compute_drift_bound(50).contains(graph.poses[-1], graph.poses[-3], True)


def test_merged_nodes_leave_consistent_edges():
    graph = create_drifting_graph([0] * 7)
    graph.merge_nodes({5: 4, 6: 30, 7: 30})
    poses_a, poses_b = graph.poses[graph.find_indices(graph.edges["keyframe_ids"]).T]
    assert len(graph.nodes) == NODE_COUNT - 3
    assert poses_a @ graph.edges["a_from_b"] == pytest.approx(poses_b, abs=1e-9)
    assert np.isfinite(ShortestPaths(graph, 0).variances).all()
