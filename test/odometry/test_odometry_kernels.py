"""The odometry's kernels against reference implementations, on seeded random problems."""

from functools import partial

import numpy as np
import pytest

from corr_ros.core.jit import compile_fast_kernel
from corr_ros.core.linear import solve_positive_definite
from corr_ros.frontend.projection_table import build_projection_table, project_ray
from corr_ros.frontend.ray_correction import (
    IS_STEREO_INDEX,
    RAY_CORRECTION_SIZE,
    compute_depth_gain,
    correct_rays,
    predict_measured_ray,
)
from corr_ros.frontend.record_dtypes import LANDMARK_DTYPE, OBSERVATION_DTYPE
from corr_ros.geometry.camera import Camera
from corr_ros.geometry.poses import convert_vector_to_rotation, invert_pose, make_pose
from corr_ros.odometry.block_tables import compute_gram_matrix, load_column
from corr_ros.odometry.bundle_adjustment import BundleProblem, adjust_bundle
from corr_ros.odometry.pose_fit import build_observation_table
from corr_ros.odometry.residuals import (
    CAMERA_STATE_SIZE,
    COLUMN_COUNT,
    DEPTH_COLUMN,
    HOST_RAY,
    INVERSE_DEPTH,
    RESIDUAL_COLUMN,
    apply_camera_step,
    linearise_observations,
)
from corr_ros.odometry.self_calibration import CALIBRATION_PARAMETER_COUNT

SEEDS = range(5)
NOISE_PX = 0.2


def sample_pose(rng, size=0.1):
    return make_pose(convert_vector_to_rotation(rng.normal(0, size, 3)), rng.normal(0, size, 3))


def sample_landmarks(rng, count):
    points = np.zeros(count, LANDMARK_DTYPE)
    points["x"], points["y"] = points["measured_x"], points["measured_y"] = rng.uniform(
        -0.5, 0.5, (2, count)
    )
    points["inverse_depth"] = points["prior_inverse_depth"] = rng.uniform(0.1, 0.6, count)
    points["prior_variance"], points["quality_score"] = 1e4, 1
    return points


def simulate_observations(points, camera, host):
    rays = np.column_stack([points["x"], points["y"], np.ones(len(points))])
    pose = invert_pose(camera) @ host
    x, y, z = (rays / points["inverse_depth"][:, None] @ pose[:3, :3].T + pose[:3, 3]).T
    observations = np.zeros(len(points), OBSERVATION_DTYPE)
    observations["x"], observations["y"], observations["inverse_depth"] = x / z, y / z, 1 / z
    observations["xx"], observations["xy"], observations["yy"], observations["pixel_size"] = (
        2e-7,
        1e-7,
        3e-7,
        2e-3,
    )
    observations["depth_weight"] = 100.0
    return observations


def compute_reference_residual(camera, host, point, observation, parameters):
    """The whitened residual in double precision, after a step in each column of the Jacobian."""
    pose, point, ray_corrections = camera.copy(), point.copy(), np.zeros((2, RAY_CORRECTION_SIZE))
    ray_corrections[:, IS_STEREO_INDEX] = 1
    ray_corrections[0, :3], ray_corrections[:, 3:6] = parameters[9:12], parameters[12:15]
    apply_camera_step(pose, ray_corrections[1], parameters[:CAMERA_STATE_SIZE].copy())
    correct_rays(point, np.arange(1), ray_corrections)
    depth = 1 / (point["inverse_depth"][0] + parameters[DEPTH_COLUMN])
    x, y, z, _ = invert_pose(pose) @ host @ [*(depth * point[k][0] for k in "xy"), depth, 1]
    ray = predict_measured_ray(ray_corrections[1], x / z, y / z)
    gain = compute_depth_gain.py_func(ray_corrections[1], x / z, y / z)
    xx, xy, yy, pixel_size = (float(observation[k]) for k in ("xx", "xy", "yy", "pixel_size"))
    covariance = np.array([[xx, xy], [xy, yy]]) + (NOISE_PX * pixel_size) ** 2 * np.eye(2)
    errors = np.subtract(ray, [observation["x"], observation["y"]])
    depth_error = gain / z + parameters[14] - observation["inverse_depth"]
    whitened = np.linalg.solve(np.linalg.cholesky(covariance), errors)
    return np.append(whitened, depth_error * observation["depth_weight"])


@compile_fast_kernel
def linearise_first_block(camera, ray_correction, host, table, rows):
    depths = load_column(table, 0, INVERSE_DEPTH)
    return linearise_observations(camera, ray_correction, host, table, 0, depths, NOISE_PX, rows, 0)


@pytest.mark.parametrize("seed", SEEDS)
def test_jacobians_match_finite_differences(seed):
    rng = np.random.default_rng(seed)
    camera, host, points = sample_pose(rng), sample_pose(rng), sample_landmarks(rng, 1)
    points["latest_inverse_depth"], points["variance"] = points["inverse_depth"], 1
    observations = simulate_observations(points, camera, host)
    table = build_observation_table(points, observations, np.arange(1), np.ones(1), host[None])
    table[0, HOST_RAY : HOST_RAY + 4] = np.tile([points["x"], points["y"]], (2, 1))
    rows = np.zeros((3, COLUMN_COUNT, 16), np.float32)
    ray_correction = np.eye(RAY_CORRECTION_SIZE)[IS_STEREO_INDEX]
    assert linearise_first_block(camera, ray_correction, host, table, rows) == 3
    assert np.abs(rows[:, RESIDUAL_COLUMN]).max() < 1e-3
    compute_residual = partial(compute_reference_residual, camera, host, points, observations[0])
    for column in {*range(COLUMN_COUNT)} - {RESIDUAL_COLUMN}:
        step = 1e-6 * np.eye(COLUMN_COUNT)[column]
        derivative = (compute_residual(step) - compute_residual(-step)) / 2e-6
        assert derivative == pytest.approx(rows[:, column, 0], abs=0.01), column


@pytest.mark.parametrize(("block_count", "column_count"), [(0, 2), (1, 1), (7, 5), (50, 8)])
def test_gram_matrix_matches_numpy(block_count, column_count):
    rng = np.random.default_rng(block_count)
    table, products = rng.normal(size=(block_count, 9, 16)).astype(np.float32), np.ones((9, 9))
    columns = np.sort(rng.permutation(9)[:column_count])
    compute_gram_matrix(table, columns, products)
    expected = np.einsum("bil,bjl->ij", table[:, columns], table[:, columns])
    assert products[np.ix_(columns, columns)] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("seed", SEEDS)
def test_bundle_adjustment_recovers_ground_truth_and_removes_outliers(seed):
    rng = np.random.default_rng(seed)
    ground_truth_poses, points = (
        np.array([sample_pose(rng) for _ in range(4)]),
        sample_landmarks(rng, 200),
    )
    points["host"], points["observer_mask"] = np.arange(200) // 100, 0b1111
    observations = np.zeros((4, 200), OBSERVATION_DTYPE)
    for k, host in np.ndindex(4, 2):
        is_hosted = points["host"] == host
        observations[k, is_hosted] = simulate_observations(
            points[is_hosted], ground_truth_poses[k], ground_truth_poses[host]
        )
    observations["x"][3, ::20] += 0.05
    depths, poses = points["inverse_depth"].copy(), ground_truth_poses.copy()
    poses[1:] = [pose @ sample_pose(rng, 3e-4) for pose in ground_truth_poses[1:]]
    points["inverse_depth"] += rng.normal(0, 2e-3, 200)
    size = 3 * CAMERA_STATE_SIZE + CALIBRATION_PARAMETER_COUNT
    prior = np.eye(size, size + 1) * np.r_[np.tile([0] * 6 + [1e12] * 3, 3), [1e12] * 5]
    problem = BundleProblem(
        points, observations, poses, np.zeros((4, RAY_CORRECTION_SIZE)), np.full(4, 0.2)
    )
    adjust_bundle(problem, np.arange(200), np.arange(1, 4), prior)
    assert np.abs(poses - ground_truth_poses).max() < 2e-5
    assert np.abs(points["inverse_depth"] - depths).max() < 1e-4
    assert np.array_equal(points["observer_mask"] == 0b0111, np.arange(200) % 20 == 0)


@pytest.mark.parametrize("seed", SEEDS)
def test_linear_solver_matches_numpy(seed):
    rng = np.random.default_rng(seed)
    jacobian, vector = rng.normal(size=(30, 12)), rng.normal(size=12)
    expected = np.linalg.solve(jacobian.T @ jacobian, vector)
    solve_positive_definite(jacobian.T @ jacobian, vector)
    assert vector == pytest.approx(expected)


@pytest.mark.parametrize("seed", SEEDS)
def test_correct_rays_inverts_predict_measured_ray(seed):
    rng = np.random.default_rng(seed)
    points, ray_corrections = (
        sample_landmarks(rng, 20),
        rng.normal(0, 0.01, (1, RAY_CORRECTION_SIZE)),
    )
    correct_rays(points, np.arange(len(points)), ray_corrections)
    for point in points:
        measured = point["measured_x"], point["measured_y"]
        assert predict_measured_ray(ray_corrections[0], point["x"], point["y"]) == pytest.approx(
            measured, abs=2e-5
        )


@pytest.mark.parametrize("model", ["plumb_bob", "equidistant"])
def test_projection_table_matches_camera_model(model):
    k = np.array([[400.0, 0, 322], [0, 405, 238], [0, 0, 1]])
    camera = Camera(k, np.array([-0.1, 0.02, 1e-3, -1e-3]), model)
    pixels = np.random.default_rng(0).uniform(1, [638, 478], (200, 2))
    projection_table = build_projection_table(camera, (640, 480))
    projected_pixels = np.array(
        [project_ray(projection_table, *ray)[0] for ray in camera.undistort(pixels)]
    )
    assert np.abs(projected_pixels - pixels).max() < 0.02
    assert np.isnan(project_ray(projection_table, 5.0, 0.0)[0]).all()
