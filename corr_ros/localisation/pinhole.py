"""A camera without distortion, and its projection of level ground.

A pose is world_from_camera, with level ground at z = 0. Its error is a 6-vector: a translation,
then a small rotation vector, both in the world's axes.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from corr_ros.core.images import downscale_image, get_image_size
from corr_ros.geometry.arrays import Array, Bytes, Floats, Size
from corr_ros.geometry.camera import Camera
from corr_ros.geometry.poses import (
    convert_rotation_to_vector,
    convert_vector_to_rotation,
    make_pose,
)
from corr_ros.geometry.warps import apply_homography, compute_resize_homography, get_image_corners

MAX_WORKING_SIDE_PX = 640
NADIR_ROTATION = np.diag([1.0, -1.0, -1.0])  # with the top of the image to the north
_MAX_TANGENT = 1.4  # of a corner's ray; wider lenses are cropped, as a tilt would show the sky


@dataclass(frozen=True, eq=False)
class PinholeCamera:
    k: Floats
    size: Size

    @cached_property
    def corners(self) -> Floats:
        return get_image_corners(self.size)

    @property
    def width_per_height(self) -> float:
        """The ground distance that the longer image side spans, divided by the height."""
        return float((self.size / self.k.diagonal()[:2]).max())

    def compute_ground_homography(self, pose: Array) -> Floats:
        """Return the (3, 3) ground_from_image of `pose` (4, 4).

        Its denominator is positive for rays that intersect the ground.
        """
        x, y, z = pose[:3, 3]
        ground_from_ray = np.array([[z, 0, -x], [0, z, -y], [0, 0, -1]])
        return np.asarray(ground_from_ray @ pose[:3, :3] @ np.linalg.inv(self.k))

    def is_ground_view(self, ground_from_image: Array) -> bool:
        """Return whether `ground_from_image` is a view from above, with no corner near
        the horizon.
        """
        depths = self.corners @ ground_from_image[2, :2] + ground_from_image[2, 2]
        if not np.isfinite(ground_from_image).all() or depths.min() * depths.max() <= 0:
            return False
        is_upright = np.linalg.det(ground_from_image) * depths[0] < 0
        return bool(is_upright and np.abs(depths).max() < 8 * np.abs(depths).min())

    def decompose_homography(self, ground_from_image: Array) -> Floats:
        """Return an approximate (4, 4) pose for `ground_from_image` (3, 3), in closed form."""
        centre = apply_homography(ground_from_image, self.k[None, :2, 2])[0]
        columns = np.linalg.inv(ground_from_image @ self.k)
        columns[:, 2] = columns @ [*centre, 1]
        columns *= np.sign(columns[2, 2]) / np.linalg.norm(columns[:, :2], axis=0).mean()
        u, _, vt = np.linalg.svd(columns[:, :2], full_matrices=False)
        east, north = (u @ vt).T
        rotation = np.array([east, north, np.cross(east, north)])
        return make_pose(rotation, [*centre, 0] - rotation @ columns[:, 2])

    def project_ground_points(self, pose: Array, points_m: Array) -> tuple[Floats, Floats]:
        """Return the (N, 2) pixels of `points_m`, and their (N, 2, 6) Jacobians by `pose`.

        `points_m` is (N, 3), or (N, 2) for points at z = 0.
        """
        rays = np.zeros((len(points_m), 3)) - pose[:3, 3]
        rays[:, : points_m.shape[1]] += points_m
        image_from_world = self.k @ pose[:3, :3].T
        homogeneous_pixels = rays @ image_from_world.T
        pixels = homogeneous_pixels[:, :2] / homogeneous_pixels[:, 2:]
        point_jacobians = (
            image_from_world[:2] - pixels[:, :, None] * image_from_world[2]
        ) / homogeneous_pixels[:, 2:, None]
        next_axes, previous_axes, rays = [1, 2, 0], [2, 0, 1], rays[:, None]
        rotation_jacobians = (
            point_jacobians[..., next_axes] * rays[..., previous_axes]
            - point_jacobians[..., previous_axes] * rays[..., next_axes]
        )
        return pixels, np.concatenate([-point_jacobians, rotation_jacobians], 2)


class Undistorter:
    """Resamples a camera's images to a `PinholeCamera` of at most `MAX_WORKING_SIDE_PX`."""

    def __init__(self, camera: Camera, size: Size) -> None:
        working_size = get_image_size(
            downscale_image(np.zeros(size[::-1], np.uint8), MAX_WORKING_SIDE_PX)
        )
        downscaled_from_original = compute_resize_homography(size, working_size)
        self.camera, self.size = camera, size
        self.pinhole = PinholeCamera(downscaled_from_original @ camera.paraxial_k, working_size)
        self._maps: tuple[Array, Array] | None = None
        rays = apply_homography(
            np.linalg.inv(self.pinhole.k), np.indices(working_size).T.reshape(-1, 2)
        )
        crop_scale = min(1.0, _MAX_TANGENT / float(np.hypot(*rays.T).max()))
        if crop_scale == 1 and camera.model != "equidistant" and not camera.distortion.any():
            return
        while crop_scale > 0.3 and not _is_inside_image(
            camera.distort(crop_scale * rays[::61]), size
        ):
            crop_scale *= 0.98
        self.pinhole = PinholeCamera(
            self.pinhole.k @ np.diag([1 / crop_scale, 1 / crop_scale, 1]), working_size
        )
        xy = apply_homography(downscaled_from_original, camera.distort(crop_scale * rays)).astype(
            np.float32
        )
        self._maps = cv2.convertMaps(
            *xy.T.reshape(2, working_size[1], working_size[0]).copy(), cv2.CV_16SC2
        )  # type: ignore[call-overload]

    def __call__(self, image: Bytes) -> Bytes:
        downscaled = downscale_image(image, MAX_WORKING_SIDE_PX)
        if self._maps is None:
            return downscaled
        undistorted = cv2.remap(
            downscaled, *self._maps, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE
        )
        return np.asarray(undistorted, np.uint8)

    def is_valid_for(self, camera: Camera, size: Size) -> bool:
        current_camera = self.camera
        is_same_lens = current_camera.model == camera.model and np.array_equal(
            current_camera.distortion, camera.distortion
        )
        is_same_projection = np.array_equal(current_camera.k, camera.k) and np.array_equal(
            current_camera.image_from_optical, camera.image_from_optical
        )
        return size == self.size and is_same_lens and is_same_projection


def apply_pose_error(pose: Array, error: Array) -> Floats:
    return make_pose(convert_vector_to_rotation(error[3:]) @ pose[:3, :3], pose[:3, 3] + error[:3])


def compute_pose_error(pose: Array, reference_pose: Array) -> Floats:
    """Return the (6,) error that `apply_pose_error` adds to `reference_pose` to obtain `pose`."""
    rotation_vector = convert_rotation_to_vector(pose[:3, :3] @ reference_pose[:3, :3].T)
    return np.concatenate([pose[:3, 3] - reference_pose[:3, 3], rotation_vector])


def compute_rotation_between(start: Array, end: Array) -> Floats:
    """Return the shortest rotation vector from the unit vector `start` to the unit vector `end`."""
    axis = np.cross(start, end)
    sine = float(np.linalg.norm(axis))
    return np.asarray(axis * math.atan2(sine, float(start @ end)) / max(sine, 1e-12))


def compute_tilt_rad(pose: Array) -> float:
    return math.acos(min(max(-pose[2, 2], -1), 1))


def compute_heading_rad(pose: Array) -> float:
    """Return the heading of the top of the image, clockwise from north, with the tilt removed."""
    return math.atan2(-pose[0, 1] - pose[1, 0], pose[0, 0] - pose[1, 1])


def make_pose_from_heading(xyz_m: Array, heading: float, down: Array | None = None) -> Floats:
    """Return the (4, 4) pose at `xyz_m` with `heading` in radians.

    `down` (3,) is the direction of gravity in the camera's axes; by default, the optical axis.
    """
    tilt = np.zeros(3) if down is None else compute_rotation_between(down, np.eye(3)[2])
    level_rotation = convert_vector_to_rotation([0, 0, -heading]) @ NADIR_ROTATION
    return make_pose(level_rotation @ convert_vector_to_rotation(tilt), xyz_m)


def _is_inside_image(xy: Array, size: Size) -> bool:
    return bool(((xy > -2) & (xy < np.add(size, 1))).all())
