"""The local map: a fixed number of keyframes, their landmarks and the observations of those."""

from dataclasses import dataclass, field

import numpy as np

from corr_ros.core.images import downscale_image, get_image_size
from corr_ros.core.jit import compile_fast_kernel
from corr_ros.core.types import Features, Frame, View
from corr_ros.frontend.corners import find_occupied_cells
from corr_ros.frontend.projection_table import ProjectionTable, build_projection_table
from corr_ros.frontend.ray_correction import RAY_CORRECTION_SIZE
from corr_ros.frontend.record_dtypes import LANDMARK_DTYPE, OBSERVATION_DTYPE
from corr_ros.geometry.arrays import Array, Bytes, Float32s, Floats, Size
from corr_ros.geometry.camera import Camera
from corr_ros.geometry.poses import invert_pose
from corr_ros.geometry.warps import compute_resize_homography, rescale_points
from corr_ros.matching.stacked_pyramid import StackedPyramid, build_stacked_pyramid
from corr_ros.odometry.checks.camera_mask import CameraMask
from corr_ros.odometry.config import MAX_KEYFRAMES, OdometryConfig
from corr_ros.odometry.self_calibration import AngularVelocityEstimate, SelfCalibration

_MIN_CELL_PX = 8
_HALF_UTILITY_AGE_FRAMES = 20  # a landmark unobserved for this long has half its utility
_MAX_KNOWN_DEPTH_RELATIVE_STD = 0.3  # relative to the scene's inverse depth


@dataclass(frozen=True, slots=True, eq=False)
class WorkingCamera:
    """A camera at the resolution at which its images are processed."""

    view: View
    camera: Camera
    working_view: View  # of the downscaled images, in their own axes
    projection_table: ProjectionTable

    @classmethod
    def from_frame(cls, frame: Frame, max_side_px: int) -> "WorkingCamera":
        """Return the camera of the calibrated `frame`, downscaled to at most `max_side_px`."""
        view, size = frame.view, get_image_size(downscale_image(frame.image, max_side_px))
        assert view.camera is not None
        k = compute_resize_homography(view.size, size) @ view.camera.k
        scaled_camera = Camera(k, view.camera.distortion, view.camera.model, size)
        return cls(
            view,
            view.camera,
            View(size, camera=scaled_camera),
            build_projection_table(scaled_camera, size),
        )

    @property
    def size(self) -> Size:
        return self.working_view.size

    @property
    def focal_px(self) -> float:
        return self.camera.focal_px * self.size[0] / self.view.size[0]

    def is_valid_for(self, view: View) -> bool:
        """Return whether `view` has the size and calibration that this camera was built from."""
        camera, other_camera = self.camera, view.camera
        if (
            view.size != self.view.size
            or other_camera is None
            or other_camera.model != camera.model
        ):
            return False
        return other_camera is camera or all(
            np.array_equal(getattr(camera, name), getattr(other_camera, name))
            for name in ("k", "distortion", "image_from_optical")
        )

    def build_pyramid(self, image: Bytes) -> StackedPyramid:
        return build_stacked_pyramid(downscale_image(image, max(self.size)))

    def to_original_pixels(self, xy: Array) -> Array:
        return rescale_points(xy, self.size, self.view.size)

    def unproject_pixels(self, xy: Array) -> Floats:
        """Return (N, 2) rays of the pixels `xy` (N, 2) of the downscaled image."""
        return self.camera.undistort(self.to_original_pixels(xy))


@dataclass(slots=True, eq=False)
class Keyframe:
    angular_velocity: AngularVelocityEstimate
    occupied_cell_count: int = 0  # grid cells that contained a landmark
    max_tracked_cell_count: int = 0  # maximum over the frames tracked since
    features: dict[int, Features] = field(default_factory=dict)  # cached by detector index
    periods: Floats = field(default_factory=lambda: np.zeros((0, 3)))  # of a repeated texture


class LocalMap:
    """Stores keyframes in numbered slots. Removing a keyframe removes the landmarks it hosts."""

    def __init__(
        self,
        config: OdometryConfig,
        working_camera: WorkingCamera,
        calibration: SelfCalibration,
        mask: CameraMask,
        example_pyramid: StackedPyramid,
    ) -> None:
        width, height = working_camera.size
        self.working_camera, self.calibration, self.mask = working_camera, calibration, mask
        self.cell_px = max(round(np.sqrt(width * height / config.landmarks)), _MIN_CELL_PX)
        self._cell_count = (width // self.cell_px + 1) * (height // self.cell_px + 1)
        slot_count = config.keyframes
        self.active_slots: list[int] = []  # the slots in use, oldest first
        self.keyframes: dict[int, Keyframe] = {}
        self.poses = np.tile(np.eye(4), (slot_count, 1, 1))  # world_from_camera
        self.ray_corrections = np.zeros((slot_count, RAY_CORRECTION_SIZE))
        self.noise_px = np.ones(slot_count)
        self.pyramid_stacks = np.zeros((slot_count, *example_pyramid[0].shape), np.uint8)
        self.landmarks = np.zeros(slot_count * self._cell_count, LANDMARK_DTYPE)
        self.stored_indices = np.zeros(0, np.int64)  # ascending; the other records are unused
        self.observations = np.zeros((slot_count, len(self.landmarks)), OBSERVATION_DTYPE)
        self.typical_inverse_depth = 1.0
        self.latest_noise_px = 0.2
        self.frame_number = 0
        self._pyramid_layout, self._protected_count = (
            example_pyramid[1],
            min(config.window, slot_count - 1),
        )

    def get_pyramid(self, slot: int) -> StackedPyramid:
        return self.pyramid_stacks[slot], self._pyramid_layout

    def add_keyframe(
        self,
        pyramid: StackedPyramid,
        pose: Floats,
        angular_velocity: AngularVelocityEstimate,
        ray_correction: Floats,
    ) -> int:
        """Store a keyframe at `pose` (world_from_camera), evicting one if full. Return its slot."""
        free_slots = [slot for slot in range(len(self.poses)) if slot not in self.keyframes]
        slot = free_slots[0] if free_slots else self._select_slot_to_evict()
        self.remove_keyframe(slot)
        self.pyramid_stacks[slot], self.poses[slot] = pyramid[0], pose
        self.noise_px[slot] = self.latest_noise_px
        self.ray_corrections[slot], self.keyframes[slot] = (
            ray_correction,
            Keyframe(angular_velocity),
        )
        self.active_slots.append(slot)
        return slot

    def remove_keyframe(self, slot: int) -> None:
        if self.keyframes.pop(slot, None) is not None:
            self.active_slots.remove(slot)
            self.stored_indices = _remove_observer(self.landmarks, self.stored_indices, slot)

    def add_landmarks(self, slot: int, landmarks: Array) -> Array:
        """Store `landmarks`, at most one per grid cell, in host `slot`. Return their indices."""
        start, stop = slot * self._cell_count, slot * self._cell_count + len(landmarks)
        indices, position = np.arange(start, stop), self.stored_indices.searchsorted(start)
        self.landmarks.put(indices, landmarks)
        self.landmarks["last_inlier_frame"][start:stop] = self.frame_number
        self.stored_indices = np.concatenate(
            [self.stored_indices[:position], indices, self.stored_indices[position:]]
        )
        return indices

    def add_observations(self, slot: int, indices: Array, observations: Array) -> None:
        self.observations[slot].put(indices, observations)
        self.landmarks["observer_mask"][indices] |= 1 << slot

    def find_observed_landmarks(self, slots: list[int]) -> Array:
        """Return the indices of the landmarks that any keyframe in `slots` hosts or observes."""
        slot_mask = sum(1 << slot for slot in slots)
        return _find_observed_landmarks(self.landmarks, self.stored_indices, slot_mask)

    @property
    def max_known_variance(self) -> float:
        """The variance of an inverse depth below which it counts as known."""
        return (_MAX_KNOWN_DEPTH_RELATIVE_STD * self.typical_inverse_depth) ** 2

    def has_known_depth(self, landmarks: Array) -> Array:
        return np.asarray(landmarks["variance"] < self.max_known_variance)

    def count_occupied_cells(self, observations: Array) -> int:
        is_occupied = find_occupied_cells(observations, self.working_camera.size, self.cell_px)
        return int(np.count_nonzero(is_occupied))

    def compute_homogeneous_points(self, landmarks: Array, origin_from_world: Floats) -> Floats:
        """Return (N, 4) homogeneous positions of `landmarks` in the frame of `origin_from_world`.

        The last coordinate is the inverse depth in the host.
        """
        return _transform_landmarks(landmarks, origin_from_world @ self.poses)

    def compute_finite_points(self, indices: Array, origin_from_world: Floats) -> Float32s:
        """Return (N, 3) positions of those landmarks `indices` that cannot be at infinity."""
        landmarks = self.landmarks.take(indices)
        points = self.compute_homogeneous_points(landmarks, origin_from_world)
        return _select_finite_points(landmarks, points)

    def project_to_rays(self, indices: Array, pose: Floats) -> Floats:
        """Return (N, 2) rays of the landmarks `indices` in a camera at
        `pose` (world_from_camera).
        """
        points = self.compute_homogeneous_points(self.landmarks.take(indices), invert_pose(pose))
        return np.asarray(points[:, :2] / np.maximum(points[:, 2:3], 1e-6))

    def project_to_pixels(self, indices: Array, pose: Floats) -> Floats:
        assert self.working_camera.working_view.camera is not None
        return self.working_camera.working_view.camera.distort(self.project_to_rays(indices, pose))

    def _select_slot_to_evict(self) -> int:
        totals = _sum_utilities(self.landmarks, self.stored_indices, self.frame_number)
        return min(self.active_slots[: -self._protected_count], key=lambda slot: totals[slot])


@compile_fast_kernel
def _find_observed_landmarks(landmarks: Array, indices: Array, slot_mask: int) -> Array:
    observed_indices, count = np.empty(len(indices), np.int64), 0
    for i in indices:
        landmark = landmarks[i]
        if landmark.quality_score > 0 and (landmark.observer_mask | 1 << landmark.host) & slot_mask:
            observed_indices[count], count = i, count + 1
    return observed_indices[:count]


@compile_fast_kernel
def _remove_observer(landmarks: Array, indices: Array, slot: int) -> Array:
    """Delete the observations and landmarks of keyframe `slot`. Return the remaining `indices`."""
    remaining_indices, count = np.empty(len(indices), np.int64), 0
    for i in indices:
        landmark = landmarks[i]
        landmark.observer_mask &= ~(1 << slot)
        if landmark.host == slot:
            landmark.quality_score = 0
        else:
            remaining_indices[count], count = i, count + 1
    return remaining_indices[:count]


@compile_fast_kernel
def _sum_utilities(landmarks: Array, indices: Array, frame_number: int) -> Floats:
    """Return, for each keyframe slot, the sum of its landmarks' quality, discounted by age."""
    totals = np.zeros(MAX_KEYFRAMES)
    for i in indices:
        landmark = landmarks[i]
        age = (frame_number - landmark.last_inlier_frame) / _HALF_UTILITY_AGE_FRAMES
        totals[landmark.host] += landmark.quality_score / (1 + age)
    return totals


@compile_fast_kernel
def _transform_landmarks(landmarks: Array, host_poses: Floats) -> Floats:
    points = np.empty((len(landmarks), 4))
    for i in range(len(landmarks)):
        landmark = landmarks[i]
        for axis in range(4):
            m = host_poses[landmark.host, axis]
            points[i, axis] = (
                m[0] * landmark.x + m[1] * landmark.y + m[2] + m[3] * landmark.latest_inverse_depth
            )
    return points


@compile_fast_kernel
def _select_finite_points(landmarks: Array, homogeneous_points: Floats) -> Float32s:
    points, count = np.empty((len(landmarks), 3), np.float32), 0
    for i in range(len(landmarks)):
        if landmarks[i].latest_inverse_depth > 3 * np.sqrt(landmarks[i].variance):
            for axis in range(3):
                points[count, axis] = homogeneous_points[i, axis] / homogeneous_points[i, 3]
            count += 1
    return points[:count]
