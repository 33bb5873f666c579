"""Copies each keyframe of the local map into a record when it leaves the sliding window."""

from dataclasses import dataclass, field, replace
from threading import Lock

import numpy as np

from corr_ros.core.keyframes import (
    KEYFRAME_POINT_DTYPE,
    LANDMARK_INDEX_BITS,
    KeyframeRecord,
    has_known_depth,
)
from corr_ros.core.types import Frame
from corr_ros.frontend.ray_correction import correct_inverse_depths, correct_rays
from corr_ros.frontend.record_dtypes import LANDMARK_DTYPE
from corr_ros.geometry.arrays import Array, Float32s, Floats
from corr_ros.geometry.poses import invert_pose
from corr_ros.matching.stacked_pyramid import get_level_image
from corr_ros.odometry.local_map import Keyframe, LocalMap
from corr_ros.odometry.self_calibration import READOUT_INDEX

_RANGE_COLUMN_COUNT = 80  # of the grid on which a depth image is sampled
_MAX_RANGE_M = 100.0
_MIN_READOUT_S = 0.005  # of a whole image; shorter estimates arise from calibration errors


@dataclass(slots=True, eq=False)
class _Registration:
    keyframe_id: int
    stamp_ns: int
    range_points: Float32s
    tracked_poses: Floats | None
    # In the camera frame: from the preceding frame, and to the following one.
    velocities: list[Floats] = field(default_factory=list)
    is_recorded: bool = False


class KeyframeRecorder:
    """Outlives segments and resets, so that keyframe and segment IDs stay unique.

    Its methods must not run during a bundle adjustment.
    """

    def __init__(self, first_keyframe_id: int = 0) -> None:
        self.segment_id = self._next_keyframe_id = first_keyframe_id
        self._registrations: dict[Keyframe, _Registration] = {}
        self._previous: tuple[Keyframe, Floats] | None = None  # with its pose in the segment
        self._records: list[KeyframeRecord] = []
        self._deliverable_count, self._lock = 0, Lock()

    def start_segment(self, local_map: LocalMap, frame: Frame) -> None:
        """Register `frame` as the first keyframe of `local_map`."""
        self.segment_id, self._local_map = self._next_keyframe_id, local_map
        self._registrations, self._previous = {}, None
        self._release_records()
        self._last_tracked = (
            frame.view.stamp_ns,
            self._local_map.poses[local_map.active_slots[-1]].copy(),
        )
        self._newest = self._create_registration(frame, None)

    def register_keyframe(self, frame: Frame, pose: Floats) -> None:
        """Assign an ID to the newest keyframe, unless it has one: `frame`, tracked at `pose`."""
        self._release_records()
        slot, stamp_ns = self._local_map.active_slots[-1], frame.view.stamp_ns
        last_stamp_ns, last_pose = self._last_tracked
        if stamp_ns != last_stamp_ns:  # a keyframe is passed again after its bundle adjustment
            self._velocity = 1e9 * (pose - last_pose)[:3, 3] / (stamp_ns - last_stamp_ns)
            if self._newest.stamp_ns == last_stamp_ns:
                self._newest.velocities.append(self._velocity @ last_pose[:3, :3])
        if self._local_map.keyframes[slot] not in self._registrations:
            self._newest = self._create_registration(
                frame, np.stack([pose, self._local_map.poses[slot]])
            )
            self._newest.velocities.append(self._velocity @ pose[:3, :3])
            pose = self._local_map.poses[slot]
        self._last_tracked = stamp_ns, pose.copy()

    def record_keyframes(self, skip_count: int) -> None:
        """Record the keyframes that have no record yet, except the newest `skip_count`."""
        local_map = self._local_map
        for slot in local_map.active_slots[: max(len(local_map.active_slots) - skip_count, 0)]:
            keyframe = local_map.keyframes[slot]
            registration = self._registrations.get(keyframe)
            if registration is None or registration.is_recorded:
                continue
            registration.is_recorded, pose = True, local_map.poses[slot].copy()
            points = self._collect_points(local_map, slot)
            is_known = has_known_depth(points)
            inverse_depths = points["inverse_depth"][is_known]
            inverse_depth = local_map.typical_inverse_depth
            tracked_poses = registration.tracked_poses
            record = KeyframeRecord(
                registration.keyframe_id,
                self.segment_id,
                replace(local_map.working_camera.working_view, stamp_ns=registration.stamp_ns),
                get_level_image(local_map.get_pyramid(slot), 0).copy(),
                points,
                registration.range_points,
                local_map.ray_corrections[slot].copy(),
                _has_rolling_shutter(local_map),
                np.mean(registration.velocities or [np.zeros(3)], axis=0),
                float(local_map.noise_px[slot]),
                1 / float(np.median(inverse_depths) if len(inverse_depths) else inverse_depth),
                pose,
                self._compute_previous_from_camera(local_map, pose),
                np.stack([pose, pose]) if tracked_poses is None else tracked_poses,
            )
            self._records.append(record)
            self._previous = keyframe, pose

    def pop_records(self, is_flushed: bool) -> list[KeyframeRecord]:
        """Return the new records, oldest first.

        Unless `is_flushed`, those of the current frame wait for the next one: the mapping thread
        may still be making them, and the result must not depend on its timing.
        """
        with self._lock:
            count = len(self._records) if is_flushed else self._deliverable_count
            self._deliverable_count = 0
            return [self._records.pop(0) for _ in range(count)]

    def _release_records(self) -> None:
        with self._lock:
            self._deliverable_count = len(self._records)

    def _create_registration(self, frame: Frame, tracked_poses: Floats | None) -> _Registration:
        keyframes = self._local_map.keyframes
        current = set(keyframes.values())
        self._registrations = {k: v for k, v in self._registrations.items() if k in current}
        registration = _Registration(
            self._next_keyframe_id, frame.view.stamp_ns, _sample_depth(frame), tracked_poses
        )
        self._registrations[keyframes[self._local_map.active_slots[-1]]] = registration
        self._next_keyframe_id += 1
        return registration

    def _compute_previous_from_camera(self, local_map: LocalMap, pose: Floats) -> Floats | None:
        if self._previous is None:
            return None
        previous, previous_pose = self._previous
        for slot, keyframe in local_map.keyframes.items():
            if keyframe is previous:
                previous_pose = local_map.poses[slot]
        return np.asarray(invert_pose(previous_pose) @ pose)

    def _collect_points(self, local_map: LocalMap, slot: int) -> Array:
        """Return the landmarks that the keyframe in `slot` hosts or has observed."""
        host_ids = np.full(len(local_map.poses), -1)
        for other_slot, keyframe in local_map.keyframes.items():
            if registration := self._registrations.get(keyframe):
                host_ids[other_slot] = registration.keyframe_id
        indices = local_map.find_observed_landmarks([slot])
        landmarks = local_map.landmarks.take(indices)
        observations = local_map.observations[slot].take(indices)
        is_hosted = landmarks["host"] == slot
        observations["depth_weight"] *= landmarks["observer_mask"] >> slot & 1
        for axis in "xy":
            observations[axis][is_hosted] = landmarks[f"measured_{axis}"][is_hosted]
        # A host's ray defines its landmark, so only the tracking noise applies to it.
        for name in ("xx", "xy", "yy"):
            observations[name][is_hosted] = 0.0
        observations["pixel_size"][is_hosted] = 1 / local_map.working_camera.focal_px
        points = create_keyframe_points(
            observations, local_map.ray_corrections[slot], float(local_map.noise_px[slot])
        )
        cell_indices = indices % (len(local_map.landmarks) // len(local_map.poses))
        points["landmark_id"] = (host_ids[landmarks["host"]] << LANDMARK_INDEX_BITS) + cell_indices
        landmarks["latest_inverse_depth"] = landmarks["inverse_depth"]
        in_camera = local_map.compute_homogeneous_points(
            landmarks, invert_pose(local_map.poses[slot])
        )
        depth_ratio = np.maximum(in_camera[:, 2], 1e-3)
        points["inverse_depth"] = in_camera[:, 3] / depth_ratio
        points["inverse_depth_variance"] = landmarks["variance"] / depth_ratio**2
        return np.asarray(points[(points["landmark_id"] >= 0) & (in_camera[:, 2] > 1e-3)])


def create_keyframe_points(observations: Array, ray_correction: Floats, noise_px: float) -> Array:
    """Return KEYFRAME_POINT_DTYPE rows with the measurements of `observations`.

    The caller fills in the landmark IDs and the estimated inverse depths.
    """
    rays, corrected = np.zeros(len(observations), LANDMARK_DTYPE), observations.copy()
    for axis in "xy":
        rays[axis] = rays[f"measured_{axis}"] = observations[axis]
    correct_rays(rays, np.arange(len(rays)), ray_correction[None].copy())
    correct_inverse_depths(corrected, ray_correction)
    min_variance = (noise_px * observations["pixel_size"]) ** 2
    x_weight = 1 / np.sqrt(observations["xx"] + min_variance)
    shear = observations["xy"] * x_weight**2
    y_variance = np.maximum(observations["yy"] - shear * observations["xy"], 0) + min_variance
    y_weight = 1 / np.sqrt(y_variance)
    points = np.zeros(len(observations), KEYFRAME_POINT_DTYPE)
    points["ray"] = np.column_stack([rays["x"], rays["y"]])
    points["measured_ray"] = np.column_stack([observations["x"], observations["y"]])
    points["whitening"] = np.column_stack([x_weight, -shear * y_weight, y_weight])
    points["measured_inverse_depth"] = corrected["inverse_depth"]
    points["depth_weight"] = observations["depth_weight"]
    return points


def _has_rolling_shutter(local_map: LocalMap) -> bool:
    ray_y_range = local_map.working_camera.size[1] / local_map.working_camera.focal_px
    return bool(abs(local_map.calibration.parameters[READOUT_INDEX]) * ray_y_range > _MIN_READOUT_S)


def _sample_depth(frame: Frame) -> Float32s:
    """Return (M, 3) points of the depth image of `frame`, on a coarse grid."""
    if frame.depth_m is None or frame.view.camera is None:
        return np.zeros((0, 3), np.float32)
    stride = max(frame.depth_m.shape[1] // _RANGE_COLUMN_COUNT, 1)
    depths_m = frame.depth_m[::stride, ::stride]
    rows, columns = np.nonzero((depths_m > 0) & (depths_m < _MAX_RANGE_M))
    rays = frame.view.camera.undistort(stride * np.column_stack([columns, rows]))
    points = np.column_stack([rays, np.ones(len(rays))]) * depths_m[rows, columns, None]
    return np.asarray(points[np.isfinite(points[:, 0])], np.float32)
