"""Conversion of a camera's motion to that of the body on which it is mounted.

A 6-vector is always a translation, followed by a small rotation as a rotation vector.
"""

import math

import numpy as np

from corr_ros.errors import InputError
from corr_ros.geometry.arrays import Array, Floats
from corr_ros.geometry.poses import (
    convert_rotation_to_vector,
    convert_vector_to_rotation,
    invert_pose,
    make_pose,
    make_skew_matrix,
)

# A level camera whose optical axis is the body's x axis.
BODY_FROM_OPTICAL = make_pose([[0, 0, 1], [-1, 0, 0], [0, -1, 0]])


def parse_mounting(text: str) -> Floats:
    """Return base_from_camera, of the optical frame, from a URDF joint's `x y z roll pitch yaw`."""
    try:
        x, y, z, roll, pitch, yaw = values = [float(v) for v in text.replace(",", " ").split()]
    except ValueError:
        raise InputError("a mounting is six numbers: x y z roll pitch yaw") from None
    if not np.isfinite(values).all() or max(map(abs, values[3:])) > 2 * np.pi:
        raise InputError("a mounting is in metres and radians; an angle cannot exceed 6.28")
    about_x, about_y, about_z = map(convert_vector_to_rotation, np.diag([roll, pitch, yaw]))
    return np.asarray(make_pose(about_z @ about_y @ about_x, [x, y, z]) @ BODY_FROM_OPTICAL)


def compute_base_pose(
    world_from_camera: Array, covariance: Array, base_from_camera: Array
) -> tuple[Floats, Floats]:
    """Return the (4, 4) world_from_base and its (6, 6) covariance, from those of the camera.

    Both covariances are in world axes. A rotation error of the camera displaces the base through
    the lever arm of `base_from_camera`.
    """
    world_from_base = world_from_camera @ invert_pose(base_from_camera)
    jacobian = np.eye(6)
    jacobian[:3, 3:] = -make_skew_matrix(world_from_base[:3, 3] - world_from_camera[:3, 3])
    return world_from_base, jacobian @ covariance @ jacobian.T


def rotate_covariance(b_from_a: Array, covariance: Array) -> Floats:
    """Return `covariance` (6, 6), given in the axes of a, in the axes of b."""
    jacobian = np.zeros((6, 6))
    jacobian[:3, :3] = jacobian[3:, 3:] = b_from_a[:3, :3]
    return np.asarray(jacobian @ covariance @ jacobian.T)


def transform_increment_covariance(base_from_camera: Array, covariance: Array) -> Floats:
    """Return the (6, 6) covariance of a base increment in its own axes, from the camera's."""
    jacobian = np.eye(6)
    jacobian[:3, 3:] = make_skew_matrix(base_from_camera[:3, 3])
    return np.asarray(jacobian @ rotate_covariance(base_from_camera, covariance) @ jacobian.T)


def compute_twist(previous_from_current: Array) -> Floats:
    """Return the (6,) SE(3) logarithm of `previous_from_current` (4, 4).

    That is the constant velocity, in the moving frame's axes, that produces it in unit time.
    """
    a, b, c = convert_rotation_to_vector(previous_from_current[:3, :3]).tolist()
    x, y, z = previous_from_current[:3, 3].tolist()
    angle = math.hypot(a, b, c)
    gain = 1 / 12 if angle < 1e-4 else (1 - angle / 2 / math.tan(angle / 2)) / angle**2
    p, q, r = b * z - c * y, c * x - a * z, a * y - b * x  # rotation vector x translation
    x, y = x - p / 2 + gain * (b * r - c * q), y - q / 2 + gain * (c * p - a * r)
    return np.array([x, y, z - r / 2 + gain * (a * q - b * p), a, b, c])
