"""The inertial estimator on simulated samples and noisy poses, without images."""

from dataclasses import replace

import numpy as np
import pytest

from corr_ros.geometry.poses import (
    compute_rotation_angle_rad,
    convert_vector_to_rotation,
    invert_pose,
    make_pose,
)
from corr_ros.inertial.estimator import InertialEstimator
from corr_ros.inertial.preintegration import preintegrate
from corr_ros.inertial.samples import stack_samples
from corr_ros.simulation.imu import IMU_FAULTS, START_STAMP_NS, SimulatedImu

RATE_HZ = 20
START = make_pose(convert_vector_to_rotation([-1.4, 0.2, 0.1]), [0, 0, 1])
POSE_STDS = np.repeat([5e-4, 2e-4], 3)
GRAVITY = np.array([0, 0, -9.81])


def sway(time_s):
    values = 0.3 * np.sin(np.array([2.1, 2.9, 1.7, 2.3, 3.1, 1.3]) * time_s + np.arange(6))
    return START @ make_pose(convert_vector_to_rotation(values[3:]), values[:3])


def cruise(time_s):
    return make_pose(START[:3, :3], [0, 2 * time_s, 1])


def run_estimator(pose_function, imu, duration_s, scale=None, stds=POSE_STDS):
    """`scale` is metres per map unit, which the estimator is not told; None for a metric map."""
    rng, estimator, faults = np.random.default_rng(0), None, []
    units = np.repeat([1 / (scale or 1), 1], 3)
    for index in range(round(duration_s * RATE_HZ)):
        time_s, stamp_ns = index / RATE_HZ, START_STAMP_NS + index * 10**9 // RATE_HZ
        data = imu.sample_interval(pose_function, time_s - 1 / RATE_HZ, time_s)
        estimator = estimator or InertialEstimator(data.calibration, stamp_ns, 8, not scale)
        estimator.add_samples([data], stamp_ns)
        prediction, noise = estimator.predict_pose(stamp_ns), rng.normal(0, stds)
        pose = pose_function(time_s) @ make_pose(convert_vector_to_rotation(noise[3:]), noise[:3])
        pose[:3, 3] *= units[0]
        covariance = np.diag((stds * units) ** 2) / 4
        estimator.add_pose(stamp_ns, pose, covariance, 0.3 / units[0], True, index % 5 == 0)
        estimator.check_alignment(stamp_ns)
        faults.append(estimator.error_message)
    return estimator, prediction, faults


def test_preintegration_equals_the_true_motion():
    imu = SimulatedImu(np.eye(4), 400, (0, 0), (0, 0), (0, 0))
    samples = stack_samples([imu.sample_interval(sway, -0.1, 1.1)], START_STAMP_NS)
    step = preintegrate(samples, 0.0013, 1.0013, np.zeros(6))
    start, end = sway(0.0013), sway(1.0013)
    velocity = (sway(0.0014) - sway(0.0012))[:3, 3] / 2e-4
    position = start[:3, 3] + velocity + GRAVITY / 2 + start[:3, :3] @ step.position
    np.testing.assert_allclose(position, end[:3, 3], atol=1e-4)
    np.testing.assert_allclose(start[:3, :3] @ step.rotation, end[:3, :3], atol=1e-5)
    biased = preintegrate(samples, 0.0013, 1.0013, np.array([0, 0, 0, 0.1, 0.2, 0.3]))
    expected = step.position - step.rotation_double_integral @ [0.1, 0.2, 0.3]
    np.testing.assert_allclose(biased.position, expected, atol=1e-9)


@pytest.mark.parametrize("time_offset_s", [-0.095, 0.0, 0.095])
def test_scale_gravity_and_calibration_are_estimated(time_offset_s):
    imu = SimulatedImu(
        time_offset_s=time_offset_s, rotation_error_rad=(0.02, -0.02, 0.01), vibration_m_s2=0.5
    )
    estimator, prediction, faults = run_estimator(sway, imu, 6, scale=7.0)
    state = prediction.state
    assert not any(faults) and estimator.scale.metres_per_unit == pytest.approx(7.0, rel=0.01)
    assert state.time_offset_s == pytest.approx(time_offset_s, abs=0.001)
    assert np.linalg.norm(state.gravity_m_s2 - GRAVITY) < 9.81 * np.radians(0.5)
    mounting_error = state.imu_from_camera @ invert_pose(imu.imu_from_camera)
    assert compute_rotation_angle_rad(mounting_error[:3, :3]) < np.radians(0.2)


@pytest.mark.parametrize("pose_function", [cruise, lambda _: START], ids=["cruising", "parked"])
def test_unobservable_scale_is_not_claimed(pose_function):
    imu = SimulatedImu(vibration_m_s2=1.0)
    estimator, prediction, faults = run_estimator(pose_function, imu, 8, scale=7.0)
    assert estimator.scale is None and prediction is None and not any(faults)


def test_metric_map_gets_gravity_at_rest():
    state = run_estimator(lambda _: START, SimulatedImu(), 1)[1].state
    assert np.linalg.norm(state.gravity_m_s2 - GRAVITY) < 9.81 * np.radians(1)


def test_known_scale_survives_constant_velocity():
    def sway_then_cruise(time_s):
        amplitude = np.exp(-((time_s / 3) ** 4))
        return sway(0) @ make_pose(np.eye(3), [amplitude * 0.3 * np.sin(3 * time_s), 0, time_s])

    imu = SimulatedImu(vibration_m_s2=1.0, rate_hz=100)
    assert run_estimator(sway_then_cruise, imu, 30, 7.0)[0].scale.metres_per_unit == pytest.approx(
        7.0, rel=0.02
    )


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("swapped axes", "axes"),
        ("negated accelerometer", "accelerometer"),
        ("acceleration in g", "reports g"),
        ("degrees per second", "degrees"),
        ("saturated gyroscope", "gyroscope"),
        ("frozen values", "gyroscope"),
        ("gaps", "gap"),
        ("another clock", "another clock"),
        ("inverted transform", "transform"),
    ],
)
def test_fault_is_named(name, expected):
    imu = replace(SimulatedImu(), fault=IMU_FAULTS[name])
    _, prediction, faults = run_estimator(sway, imu, 4)
    assert any(expected in fault for fault in faults), set(faults)
    assert prediction is None


def test_saturation_is_named_and_fusion_resumes():
    def sway_with_burst(time_s):
        yaw_rad = 0.6 * np.exp(-(((time_s - 3) / 0.12) ** 2))
        return sway(time_s) @ make_pose(convert_vector_to_rotation([0, yaw_rad, 0]))

    def clip_rates(data):
        return replace(data, angular_velocity_rad_s=data.angular_velocity_rad_s.clip(-2.2, 2.2))

    estimator, prediction, faults = run_estimator(
        sway_with_burst, SimulatedImu(fault=clip_rates), 5, scale=7.0
    )
    assert any("saturated at 2.2 rad/s" in fault for fault in faults) and not faults[-1]
    assert prediction is not None and estimator.scale.metres_per_unit == pytest.approx(
        7.0, rel=0.02
    )


def test_window_factor_opposes_a_displaced_keyframe():
    estimator = run_estimator(sway, SimulatedImu(), 4)[0]
    steps = np.zeros((8, 6))
    steps[4] = [0.01, -0.02, 0.01, 0.01, 0, -0.01]
    estimator.apply_steps(steps)
    information, gradient = estimator.linearise_factor(8)
    columns = slice(24, 30)
    correction = -np.linalg.solve(information[columns, columns], gradient[columns])
    np.testing.assert_allclose(correction, -steps[4], atol=1.5e-3)


def test_gravity_is_not_predicted_with_an_unresolved_time_offset():
    for duration_s in (0.6, 0.8, 1.0, 1.2):
        prediction = run_estimator(sway, SimulatedImu(time_offset_s=0.09), duration_s)[1]
        if prediction is not None:
            assert np.linalg.norm(prediction.state.gravity_m_s2 - GRAVITY) < 9.81 * np.radians(1.5)
    assert prediction is not None


def test_scale_is_found_from_the_noisy_positions_of_a_distant_scene():
    def weave(time_s):
        return make_pose(START[:3, :3], [2 * np.sin(0.6 * time_s), 2 * time_s, 1])

    stds = np.repeat([0.05, 1e-4], 3)
    estimator, _, faults = run_estimator(weave, SimulatedImu(), 12, 300.0, stds)
    assert not any(faults) and estimator.scale.metres_per_unit == pytest.approx(300, rel=0.03)


def test_prediction_continues_beyond_the_sample_buffer():
    imu = SimulatedImu(rate_hz=100)
    estimator = run_estimator(sway, imu, 6)[0]
    for index in range(24, 80):
        stamp_ns = START_STAMP_NS + index * 250_000_000
        estimator.add_samples([imu.sample_interval(sway, index / 4 - 0.35, index / 4)], stamp_ns)
    prediction = estimator.predict_pose(stamp_ns)
    error_m = np.linalg.norm((prediction.state.map_from_camera - sway(79 / 4))[:3, 3])
    assert error_m < 2 and error_m**2 < 9 * np.trace(prediction.pose_covariance[:3, :3])


def feed_new_map(estimator, pose_function, indices, get_map_pose, has_translation=True):
    """Add frames whose pose in the map is `get_map_pose(true pose)`; return the faults."""
    faults = []
    for index in indices:
        time_s, stamp_ns = index / RATE_HZ, START_STAMP_NS + index * 10**9 // RATE_HZ
        data = SimulatedImu().sample_interval(pose_function, time_s - 1 / RATE_HZ, time_s)
        estimator.add_samples([data], stamp_ns)
        estimator.predict_pose(stamp_ns)
        pose, covariance = get_map_pose(pose_function(time_s)), np.diag(POSE_STDS**2)
        estimator.add_pose(stamp_ns, pose, covariance, 1.0, has_translation, False)
        estimator.check_alignment(stamp_ns)
        faults.append(estimator.error_message)
    return faults


def scale_pose(pose, rotation_per_m=0.0):
    """The pose in a map with 7 m per unit, which may mistake the translation for a rotation."""
    error = convert_vector_to_rotation([rotation_per_m * pose[1, 3], 0, 0])
    return make_pose(error @ pose[:3, :3], pose[:3, 3] / 7)


def test_parallax_absorbed_before_initialisation_is_no_gyroscope_fault():
    estimator = run_estimator(cruise, SimulatedImu(), 1 / RATE_HZ, scale=7.0)[0]
    faults = feed_new_map(estimator, cruise, range(1, 8), lambda p: scale_pose(p, 0.1), False)
    assert not any(faults + feed_new_map(estimator, cruise, range(8, 60), scale_pose))


def test_new_map_gets_a_scale_only_once_it_agrees_with_the_prediction():
    def sway_then_cruise(time_s):
        offset = [np.exp(-((time_s / 3) ** 4)) * 0.3 * np.sin(3 * time_s), 2 * time_s, 0]
        return make_pose(START[:3, :3], offset)

    estimator = run_estimator(sway_then_cruise, SimulatedImu(), 5, scale=3.0)[0]
    estimator.start_map(should_dead_reckon=True)
    feed_new_map(estimator, sway_then_cruise, range(100, 115), lambda p: scale_pose(p, 0.07))
    assert estimator.scale is None
    assert not any(feed_new_map(estimator, sway_then_cruise, range(115, 140), scale_pose))
    assert estimator.scale.metres_per_unit == pytest.approx(7, rel=0.05)
