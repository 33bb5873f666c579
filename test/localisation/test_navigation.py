"""Fusion of map fixes with odometry and an IMU, and the hand-over from GNSS."""

import math
from dataclasses import replace

import numpy as np
import pytest
from map_scenes import (
    build_config,
    convert_to_degrees,
    create_textured_ground,
    make_camera_pose,
    render_frame,
)

from corr_ros.core.measurements import AuxiliaryMeasurements
from corr_ros.errors import InputError
from corr_ros.geometry.camera import Camera
from corr_ros.geometry.mounting import parse_mounting
from corr_ros.geometry.poses import convert_vector_to_rotation, invert_pose, make_pose
from corr_ros.geometry.uncertainty import CHI2_95
from corr_ros.localisation.navigation.config import NavigationConfig
from corr_ros.localisation.navigation.error_state import PoseMeasurement
from corr_ros.localisation.navigation.odometry_buffer import OdometryBuffer
from corr_ros.localisation.navigation.odometry_filter import OdometrySource
from corr_ros.localisation.pinhole import apply_pose_error, compute_pose_error
from corr_ros.localisation.pose_filter import PoseWithCovariance
from corr_ros.localisation.position import compute_position
from corr_ros.pipelines.locate import Localiser
from corr_ros.simulation.flight import SimulatedGround, create_drone_camera
from corr_ros.simulation.imu import IMU_FAULTS, SimulatedImu
from corr_ros.simulation.map_file import write_map

GROUND = create_textured_ground()
CLOUD = replace(GROUND, image=np.full_like(GROUND.image, 230))
CAMERA = create_drone_camera((240, 180))
BASE_FROM_CAMERA = parse_mounting("1.5 0.5 -0.3 0 1.5708 0.4")
ODOM_FROM_MAP = make_pose(convert_vector_to_rotation([0.3, -0.2, 2.0]), [500.0, -20.0, 7.0])
PERIOD_S = 0.25


@pytest.fixture(scope="module")
def shared_localiser(tmp_path_factory):
    directory = tmp_path_factory.mktemp("map")
    config = build_config(cache=str(directory))
    with Localiser(write_map(directory / "map.tif", GROUND), config) as localiser:
        yield localiser


@pytest.fixture
def localiser(shared_localiser):
    shared_localiser.gate.__init__()
    shared_localiser.reset()
    return shared_localiser


def make_route_pose(index):
    return make_camera_pose(-80 + 4 * index, 20 * math.sin(index / 8), heading_deg=3 * index)


def fly_route(localiser, frame_count, cloud_indices, corrupt_odometry=lambda index, pose: pose):
    """Return each frame's location and error. The odometry has a scale error of 8%."""
    results = []
    for index in range(frame_count):
        pose, ground = make_route_pose(index), CLOUD if index in cloud_indices else GROUND
        frame = render_frame(ground, pose, 1 + PERIOD_S * index, CAMERA)
        odom_from_base = ODOM_FROM_MAP @ pose @ invert_pose(BASE_FROM_CAMERA)
        odom_from_base[:3, 3] *= 1.08
        if (odom_from_base := corrupt_odometry(index, odom_from_base)) is not None:
            localiser.add_odometry(frame.view.stamp_ns, odom_from_base)
        location = localiser.step(frame, AuxiliaryMeasurements(base_from_camera=BASE_FROM_CAMERA))
        error_m = location and math.dist(location.position.map_from_camera[:2, 3], pose[:2, 3])
        results.append((location, error_m))
    return results


def reset_odometry_in_cloud(index, pose):
    return pose if index < 18 else invert_pose(ODOM_FROM_MAP) @ pose


@pytest.mark.parametrize("corrupt_odometry", [lambda index, pose: pose, reset_odometry_in_cloud])
def test_odometry_bridges_a_cloud_and_predicts_the_next_fix(localiser, corrupt_odometry):
    results = fly_route(localiser, 26, range(14, 24), corrupt_odometry)
    assert all(location and error_m < location.position.radius_m for location, error_m in results)
    assert max(error_m for _, error_m in results) < 2
    radii_m = [location.position.radius_m for location, _ in results]
    assert radii_m[23] > radii_m[13] and radii_m[23] > radii_m[24]
    location = results[24][0]
    assert (location.method, location.resets, location.warning) == ("structure", 0, "")
    velocity_m_s = (make_route_pose(24) - make_route_pose(23))[:3, 3] / PERIOD_S
    assert location.position.velocity_m_s == pytest.approx(velocity_m_s, abs=1)


@pytest.mark.parametrize(
    "corrupt_odometry",
    [
        lambda index, pose: np.eye(4),
        lambda index, pose: make_pose(pose[:3, :3], -pose[:3, 3]),
        lambda index, pose: pose if index < 8 else None,
    ],
    ids=["constant", "mirrored", "stopped"],
)
def test_faulty_odometry_changes_no_position_and_bridges_nothing(localiser, corrupt_odometry):
    results = fly_route(localiser, 13, [12], corrupt_odometry)
    assert all(location and error_m < 1 for location, error_m in results[:12])
    assert not any(location for location, _ in results[12:])


def test_contradicted_dead_reckoning_widens_the_region_and_its_jump_is_counted(localiser):
    def drift_in_cloud(index, pose):
        return make_pose(np.eye(3), [np.clip(index - 9, 0, 7), 0, 0]) @ pose

    results = fly_route(localiser, 21, range(10, 16), drift_in_cloud)
    locations, errors_m = zip(*results[16:], strict=True)
    assert min(errors_m[:4]) > 5 and errors_m[4] < 1
    assert [location.resets for location in locations] == [0, 0, 0, 0, 1]
    assert [location.status for location in locations] == ["tracked"] * 4 + ["fix"]
    assert all(error_m < location.position.radius_m for location, error_m in results[16:])


def test_confirmed_track_is_not_replaced_by_a_duplicate_of_unmapped_ground(tmp_path):
    flown = create_textured_ground(2, (800, 480))
    mapped = flown.image.copy()
    mapped[:200, 400:], mapped[280:, 400:] = mapped[280:, 400:], 255
    map_path = write_map(tmp_path / "map.tif", SimulatedGround(mapped, flown.pixel_m))
    with Localiser(map_path, build_config(cache=str(tmp_path))) as localiser:
        for index in range(20):
            pose = make_camera_pose(-150 + 14 * index, -70)
            frame = render_frame(flown, pose, 1 + index / 2, CAMERA)
            localiser.add_odometry(frame.view.stamp_ns, pose)
            location = localiser.step(frame)
            assert math.dist(location.position.map_from_camera[:2, 3], pose[:2, 3]) < 2
    assert "left the map" in location.reason


def test_poses_attitude_and_odometry_of_a_rectified_image_are_in_the_optical_frame(localiser):
    image_from_optical = convert_vector_to_rotation([0.05, -0.03, 0.02])
    for index in range(9):
        frame = render_frame(
            GROUND if index < 8 else CLOUD, make_route_pose(index), 1 + index / 4, CAMERA
        )
        camera = replace(frame.view.camera, image_from_optical=image_from_optical)
        pose = make_route_pose(index) @ make_pose(image_from_optical)
        localiser.add_odometry(frame.view.stamp_ns, pose)
        location = localiser.step(
            replace(frame, view=replace(frame.view, camera=camera)),
            AuxiliaryMeasurements(down=-pose[2, :3]),
        )
        error = np.abs(compute_pose_error(location.position.map_from_camera, pose))
        assert error[:3].max() < 0.5 and error[3:].max() < 0.01


def test_covariance_includes_a_map_error_that_is_smaller_than_a_pixel(localiser):
    estimate = PoseWithCovariance(make_camera_pose(0, 0), 1e-4 * np.eye(6))
    config = build_config(map_error_m=0.4).localiser
    position = compute_position(estimate, Camera(CAMERA.k), localiser.geo_map, config)
    assert position.covariance[:2, :2] == pytest.approx(0.4**2 * np.eye(2))


@pytest.mark.parametrize("fault", [None, "acceleration in g"])
def test_imu_bridges_a_cloud_unless_it_contradicts_the_fixes(localiser, fault):
    imu = SimulatedImu(fault=IMU_FAULTS.get(fault), rotation_error_rad=(0.01, -0.01, 0.0))
    for index in range(0, 26, 2):
        pose, time_s = make_route_pose(index), PERIOD_S * index
        frame = render_frame(CLOUD if index > 18 else GROUND, pose, 1 + time_s, CAMERA)
        samples = imu.sample_interval(lambda t: make_route_pose(t / PERIOD_S), time_s - 0.5, time_s)
        location = localiser.step(replace(frame, imu=samples))
        assert bool(location) == (index <= 18 or fault is None)
        if location:
            error_m = math.dist(location.position.map_from_camera[:2, 3], pose[:2, 3])
            assert error_m < min(location.position.radius_m, 2)
    assert ("the IMU contradicts" in location.warning) == (fault is not None)


def test_odometry_buffer_interpolates_and_ends_at_a_frozen_pose():
    buffer = OdometryBuffer()
    for index in range(20):
        x_m = 2.0 * min(index, 10)
        buffer.add_pose(
            index * 10**8, make_pose(convert_vector_to_rotation([0, 0, x_m / 20]), [x_m, 0, 0])
        )
    for stamp_ns in (450_000_000, 1_200_000_000):
        pose = buffer.interpolate_sample(stamp_ns).odom_from_base
        time_s = stamp_ns / 1e9
        assert (pose[0, 3], pose[1, 0]) == pytest.approx((20 * time_s, math.sin(time_s)))
    assert buffer.interpolate_sample(1_500_000_000) is None
    with pytest.raises(InputError, match="finite"):
        buffer.add_pose(10**10, np.full((4, 4), np.nan))


def test_odometry_buffer_survives_outliers_and_measures_the_velocity_noise():
    buffer, rng, scores = OdometryBuffer(), np.random.default_rng(0), []
    for index in range(200):
        true_m = np.array([index * 25 / 30, 0, 0])
        noisy_m = rng.normal(true_m, min(0.05 + index / 200, 0.3)) + 20 * (index % 50 == 49)
        buffer.add_pose(stamp_ns := index * 33_333_333, make_pose(np.eye(3), noisy_m))
        sample = buffer.interpolate_sample(stamp_ns)
        assert sample.segment_index == 0 and math.dist(sample.odom_from_base[:3, 3], true_m) < 1.5
        if index > 50:
            scores.append((sample.velocity[:3] - [25, 0, 0]) / sample.velocity_std_m_s)
    assert 0.7 < np.std(scores) < 1.3


@pytest.mark.parametrize("step_m", [0.0, 12.0])
def test_filter_is_consistent_under_correlated_fix_errors(step_m):
    rng, stds = np.random.default_rng(0), np.array([2, 2, 1, 0.005, 0.005, 0.003])
    correlation, chi_squares = math.exp(-step_m / 100), []
    for _ in range(40):
        state, shared_error, scale = None, rng.normal(size=6), rng.normal(1, 0.1)
        source = OdometrySource(NavigationConfig())
        for index in range(20):
            pose = make_camera_pose(step_m * index, 0, 300)
            shared_error = rng.normal(correlation * shared_error, math.sqrt(1 - correlation**2))
            error = stds * rng.normal(math.sqrt(0.6) * shared_error, math.sqrt(0.4))
            fix = PoseWithCovariance(apply_pose_error(pose, error), np.diag(stds**2))
            odom_from_base = ODOM_FROM_MAP @ make_pose(pose[:3, :3], scale * pose[:3, 3])
            source.buffer.add_pose(stamp_ns := index * 500_000_000, odom_from_base)
            if state is None:
                state = source.start_filter(stamp_ns, np.eye(4), fix.pose)
            else:
                state = source.propagate_filter(state, stamp_ns, np.eye(4))
            state = state.fuse_fix(PoseMeasurement(fix, 100))
        error_m = (state.map_from_camera - pose)[:2, 3]
        chi_squares.append(error_m @ np.linalg.solve(state.error.pose_covariance[:2, :2], error_m))
    assert np.mean(np.less(chi_squares, CHI2_95)) >= 0.85 and 1 < np.mean(chi_squares) < 3


def test_gnss_that_contradicts_the_fixes_is_reported_and_never_followed(localiser):
    has_warning = []
    for index in range(18):
        pose = make_route_pose(index)
        frame = render_frame(GROUND, pose, 1 + PERIOD_S * index, CAMERA)
        reported_m = pose[:2, 3] + [0, 40 * (4 <= index < 8)]
        localiser.priors.add_gnss_fix(
            frame.view.stamp_ns, *convert_to_degrees(*reported_m), np.eye(2)
        )
        location = localiser.step(frame)
        assert math.dist(location.position.map_from_camera[:2, 3], pose[:2, 3]) < 1
        has_warning.append("the GNSS is 40 m from the map fix" in location.warning)
    assert np.flatnonzero(has_warning).tolist() == list(range(4, 16))


def test_wrong_gnss_and_compass_only_delay_the_first_fix(localiser):
    pose = make_camera_pose(-90, 0)
    for time_s in (1.0, 1.5):
        frame = render_frame(GROUND, pose, time_s, CAMERA)
        localiser.priors.add_gnss_fix(frame.view.stamp_ns, *convert_to_degrees(5000, 0), None)
        location = localiser.step(frame, AuxiliaryMeasurements(heading_rad=math.pi))
    assert math.dist(location.position.map_from_camera[:2, 3], pose[:2, 3]) < 1
    assert "GNSS" in location.warning


@pytest.mark.parametrize("prior", ["gnss", "initial pose"])
def test_prior_selects_one_of_two_identical_areas(tmp_path, prior):
    ground = SimulatedGround(np.tile(GROUND.image[:260, :320], 2), GROUND.pixel_m)
    frame = render_frame(ground, make_camera_pose(80, 0), 1.0, CAMERA)
    config = build_config(cache=str(tmp_path))
    with Localiser(write_map(tmp_path / "map.tif", ground), config) as localiser:
        with pytest.raises(InputError, match="off the map"):
            localiser.priors.set_initial_pose(np.array([900.0, 0.0]))
        if prior == "gnss":
            localiser.priors.add_gnss_fix(10**9, *convert_to_degrees(85, 3), 9 * np.eye(2))
        else:
            localiser.priors.set_initial_pose(np.array([90.0, 10.0]), heading_rad=0.1)
        position = localiser.step(frame).position
    assert math.dist(position.map_from_camera[:2, 3], (80, 0)) < 1
