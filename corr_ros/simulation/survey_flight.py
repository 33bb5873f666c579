"""A survey flight with banked turns over hills and a lake, and a map from another season."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import cv2
import numpy as np

from corr_ros.core.types import Frame
from corr_ros.geometry.arrays import Array, Bools, Floats
from corr_ros.geometry.mounting import parse_mounting
from corr_ros.geometry.poses import convert_vector_to_rotation, invert_pose, make_pose
from corr_ros.inertial.preintegration import GRAVITY_M_S2
from corr_ros.localisation.pinhole import PinholeCamera, apply_pose_error
from corr_ros.simulation.flight import (
    SimulatedGround,
    create_hills,
    render_countryside,
    render_flight,
)
from corr_ros.simulation.imu import SimulatedImu

MOUNTING = "0 0 0 0 1.5708 0"  # straight down, with the top of the image ahead
BASE_FROM_CAMERA = parse_mounting(MOUNTING)
PIXEL_M, HEIGHT_M, SPEED_M_S = 1.5, 300.0, 25.0
_SAMPLE_RATE_HZ = 200  # that of `SimulatedImu`, which differentiates the poses
_PADDING_S = 1.0  # for the IMU samples around the first and last frame
_TURN_TIME_CONSTANT_S = 16.0
_LAKE_HALF_WIDTH_M, _MAP_MARGIN_M = 280.0, 350.0
_WATER_INTENSITY = 60
_RELIEF_STD_M, _HILL_WAVELENGTH_PX = 25.0, 600.0
_TILE_SIDE_LENGTH_PX = 256


@dataclass(frozen=True, eq=False)
class SurveyFlight:
    """The map frame's origin is on the ground at the map's centre."""

    mapped: SimulatedGround
    flown: SimulatedGround
    states: Floats  # (N, 6) at `_SAMPLE_RATE_HZ`: the base's position, roll, pitch and yaw
    duration_s: float
    water_interval_s: tuple[float, float]  # during which the camera sees only water

    @classmethod
    def from_seed(
        cls, seed: int, duration_s: float, leg_count: int, water_duration_s: float
    ) -> "SurveyFlight":
        """Fly `leg_count` legs, with `water_duration_s` of only water at the flight's middle."""
        rng = np.random.default_rng(seed)
        states = _sample_route(rng, duration_s, leg_count)
        half_extent_m = np.abs(states[:, :2]).max(0) + _MAP_MARGIN_M
        tile_counts = np.ceil(2 * half_extent_m / PIXEL_M / _TILE_SIDE_LENGTH_PX).astype(int)
        images = render_countryside(rng, *tile_counts.tolist())[:2]
        size = images.shape[2], images.shape[1]
        interval_s = (duration_s - water_duration_s) / 2, (duration_s + water_duration_s) / 2
        first, last = (round((time_s + _PADDING_S) * _SAMPLE_RATE_HZ) for time_s in interval_s)
        lake_px = states[first:last, :2] * [1, -1] / PIXEL_M + np.divide(size, 2)
        for image in images:
            thickness_px = round(2 * _LAKE_HALF_WIDTH_M / PIXEL_M)
            points = [lake_px[::20].astype(np.int32)]
            cv2.polylines(image, points, False, (_WATER_INTENSITY,), thickness_px)
        elevations_m = _RELIEF_STD_M * create_hills(rng, size, _HILL_WAVELENGTH_PX)
        states[:, 2] -= (origin_elevation_m := elevations_m[size[1] // 2, size[0] // 2])
        mapped, flown = (
            SimulatedGround(image, PIXEL_M, elevations_m - origin_elevation_m) for image in images
        )
        return cls(mapped, flown, states, duration_s, interval_s)

    def list_frame_times_s(self, rate_hz: float) -> Floats:
        return np.arange(round(self.duration_s * rate_hz)) / rate_hz

    def is_over_water(self, times_s: Floats) -> Bools:
        """Return whether the point below the camera is in the lake at each of `times_s`."""
        start_s, end_s = self.water_interval_s
        margin_s = _LAKE_HALF_WIDTH_M / SPEED_M_S
        return (times_s > start_s - margin_s) & (times_s < end_s + margin_s)

    def compute_pose(self, time_s: float) -> Floats:
        """Return the (4, 4) map_from_camera at `time_s`."""
        index, fraction = divmod((time_s + _PADDING_S) * _SAMPLE_RATE_HZ, 1)
        state = [1 - fraction, fraction] @ self.states[int(index) : int(index) + 2]
        roll, pitch, yaw = map(convert_vector_to_rotation, np.diag(state[3:]))
        return np.asarray(make_pose(yaw @ pitch @ roll, state[:3]) @ BASE_FROM_CAMERA)

    def render_frames(
        self, pinhole: PinholeCamera, rate_hz: float, imu: SimulatedImu | None = None
    ) -> Iterator[Frame]:
        times_s = self.list_frame_times_s(rate_hz)
        poses = np.array([self.compute_pose(time_s) for time_s in times_s])
        frames = render_flight(self.flown, pinhole, poses, rate_hz)
        for time_s, frame in zip(times_s, frames, strict=True):
            if imu is not None:
                samples = imu.sample_interval(self.compute_pose, time_s - 1 / rate_hz, time_s)
                frame = replace(frame, imu=samples)
            yield frame

    def simulate_odometry(self, rate_hz: float, seed: int = 0) -> Floats:
        """Return (N, 4, 4) odom_from_base with the errors of a typical visual-inertial odometry.

        Its scale is 5% off and wanders, its heading drifts by 1 degree per minute, and over water
        it integrates an acceleration error of 0.02 m/s^2.
        """
        rng, times_s = np.random.default_rng(seed), self.list_frame_times_s(rate_hz)
        poses = [self.compute_pose(time_s) @ invert_pose(BASE_FROM_CAMERA) for time_s in times_s]
        start_s, end_s = self.water_interval_s
        acceleration_m_s2, phase = rng.normal(0, 0.02, 3), rng.uniform(0, 2 * math.pi)
        position_m, results = np.zeros(3), []
        for time_s, previous, pose in zip(times_s, [poses[0], *poses], poses, strict=False):
            rotation = convert_vector_to_rotation([0, 0, phase + math.radians(time_s / 60)])
            scale = 1.05 + 0.02 * math.sin(time_s / 40 + phase)
            position_m = position_m + scale * rotation @ (pose - previous)[:3, 3]
            position_m += rng.normal(0, 0.1 / math.sqrt(rate_hz), 3)
            if start_s < time_s < end_s:
                position_m += acceleration_m_s2 * (time_s - start_s) / rate_hz
            noise = rng.normal(0, [0.05] * 3 + [5e-4] * 3)
            results.append(apply_pose_error(make_pose(rotation @ pose[:3, :3], position_m), noise))
        return np.array(results)


def _sample_route(rng: np.random.Generator, duration_s: float, leg_count: int) -> Floats:
    """Return the (N, 6) states of a route of parallel legs that is centred at the origin."""
    sample_count = round((duration_s + 2 * _PADDING_S) * _SAMPLE_RATE_HZ)
    times_s = np.arange(sample_count) / _SAMPLE_RATE_HZ - _PADDING_S

    def sample_oscillation(amplitude: float, period_s: float) -> Array:
        return amplitude * np.sin(2 * math.pi * (times_s / period_s + rng.random()))

    yaw = sample_oscillation(0.15, 23.0)
    for index in range(1, leg_count):
        phase = (times_s - index * duration_s / leg_count) / _TURN_TIME_CONSTANT_S
        yaw = yaw - (-1) ** index * math.pi * (1 + np.tanh(phase)) / 2
    speed_m_s = SPEED_M_S + sample_oscillation(2.0, 17.0)
    xy_m = np.cumsum(speed_m_s * [np.cos(yaw), np.sin(yaw)], axis=1) / _SAMPLE_RATE_HZ
    xy_m -= (xy_m.min(1, keepdims=True) + xy_m.max(1, keepdims=True)) / 2
    roll = -np.arctan(speed_m_s * np.gradient(yaw) * _SAMPLE_RATE_HZ / GRAVITY_M_S2)
    return np.column_stack(
        [
            *xy_m,
            HEIGHT_M + sample_oscillation(10.0, 41.0),
            roll + sample_oscillation(0.02, 2.3),
            sample_oscillation(0.03, 3.7),
            yaw,
        ]
    )
