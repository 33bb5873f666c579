"""Rigid transforms as 4x4 matrices named `b_from_a`: x_b = b_from_a @ x_a."""

import math

import cv2
import numpy as np
from numpy.typing import ArrayLike

from corr_ros.geometry.arrays import Array, Floats

_IDENTITY = np.eye(4)  # copying it is several times faster than np.eye


def make_pose(rotation: ArrayLike, translation: ArrayLike = (0.0, 0.0, 0.0)) -> Floats:
    pose = _IDENTITY.copy()
    pose[:3, :3], pose[:3, 3] = rotation, np.asarray(translation).ravel()
    return pose


def invert_pose(b_from_a: Array) -> Floats:
    (xx, xy, xz, x), (yx, yy, yz, y), (zx, zy, zz, z) = b_from_a[:3].tolist()  # twice NumPy's speed
    return np.array(
        [
            [xx, yx, zx, -xx * x - yx * y - zx * z],
            [xy, yy, zy, -xy * x - yy * y - zy * z],
            [xz, yz, zz, -xz * x - yz * y - zz * z],
            [0.0, 0.0, 0.0, 1.0],
        ]
    )


def convert_vector_to_rotation(axis_angle_rad: ArrayLike) -> Floats:
    return np.asarray(cv2.Rodrigues(np.asarray(axis_angle_rad, np.float64))[0], np.float64)


def convert_rotation_to_vector(rotation: Array) -> Floats:
    (xx, xy, xz), (yx, yy, yz), (zx, zy, zz) = rotation.tolist()
    if xx + yy + zz < 1:  # beyond a right angle, the antisymmetric part loses accuracy
        return np.asarray(cv2.Rodrigues(rotation)[0], np.float64).ravel()
    twice_sine = math.hypot(zy - yz, xz - zx, yx - xy)
    gain = math.atan2(twice_sine, xx + yy + zz - 1) / twice_sine if twice_sine else 0.5
    return np.array([gain * (zy - yz), gain * (xz - zx), gain * (yx - xy)])


def compute_rotation_angle_rad(rotation: Array) -> float:
    (xx, xy, xz), (yx, yy, yz), (zx, zy, zz) = rotation.tolist()
    return math.atan2(math.hypot(zy - yz, xz - zx, yx - xy), xx + yy + zz - 1)


def compute_rotation_angles_rad(rotations: Array) -> Floats:
    """Return the angles of `rotations` (..., 3, 3); accurate near zero, unlike the
    trace's arccos.
    """
    twice_sine = np.linalg.norm(_extract_antisymmetric_part(rotations), axis=-1)
    return np.asarray(np.arctan2(twice_sine, rotations.trace(0, -2, -1) - 1))


def convert_quaternion_to_rotation(xyzw: ArrayLike) -> Floats:
    """Return the (..., 3, 3) rotations of the quaternions `xyzw` (..., 4), of any norm."""
    unit = np.asarray(xyzw, np.float64)
    unit = unit / np.linalg.norm(unit, axis=-1, keepdims=True)
    cross = np.cross(np.eye(3), unit[..., None, :3])
    return np.asarray(np.eye(3) + 2 * cross @ (unit[..., 3, None, None] * np.eye(3) + cross))


def convert_rotation_to_quaternion(rotation: Array) -> Floats:
    """Return the unit quaternions (x, y, z, w), with w >= 0, of `rotation` (..., 3, 3)."""
    trace = rotation.trace(0, -2, -1)[..., None, None]
    # 4 q q^T, whose largest row is q at full precision.
    products = np.empty((*rotation.shape[:-2], 4, 4))
    products[..., :3, :3] = rotation + rotation.swapaxes(-2, -1) + (1 - trace) * np.eye(3)
    products[..., 3, :3] = products[..., :3, 3] = _extract_antisymmetric_part(rotation)
    products[..., 3:, 3:] = 1 + trace
    largest = products.diagonal(0, -2, -1).argmax(axis=-1)
    row = np.take_along_axis(products, largest[..., None, None], axis=-2)[..., 0, :]
    return np.asarray(row / np.copysign(np.linalg.norm(row, axis=-1, keepdims=True), row[..., 3:]))


def _extract_antisymmetric_part(rotation: Array) -> Floats:
    """Return the axis of `rotation`, times twice the sine of its angle."""
    return np.asarray((rotation - rotation.swapaxes(-2, -1))[..., [2, 0, 1], [1, 2, 0]])


def make_skew_matrix(vector: Array) -> Floats:
    """Return the (3, 3) cross-product matrix of `vector`: its product with v is `vector` x v."""
    x, y, z = vector.tolist()
    return np.array([[0.0, -z, y], [z, 0.0, -x], [-y, x, 0.0]])


def compute_essential_matrix(b_from_a: Array) -> Floats:
    """Return the (3, 3) essential matrix E of `b_from_a` (4, 4), with ray_b^T E ray_a = 0."""
    return np.asarray(make_skew_matrix(b_from_a[:3, 3]) @ b_from_a[:3, :3])
