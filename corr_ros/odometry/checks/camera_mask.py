"""A learned mask of image regions that are fixed to the camera, such as the robot's body."""

import cv2
import numpy as np

from corr_ros.core.types import Matches
from corr_ros.geometry.arrays import Array, Bools, Size
from corr_ros.geometry.warps import compute_grid_cell_indices
from corr_ros.matching.patch_alignment import align_patches
from corr_ros.matching.stacked_pyramid import StackedPyramid

STATIONARY_TOLERANCE_PX = 1.0
_GRID_SIZE = 32  # mask cells along each image axis
_COVERAGE_GRID_SIZE = 8
_MIN_HULL_POINT_COUNT = 20
_MIN_CORRELATION = 0.85
_MAX_POSITION_STD_PX = 1.0  # excludes edges, which appear stationary when they move lengthwise


class CameraMask:
    """A grid mask over an image of `size`. It persists across maps until the camera changes."""

    def __init__(self, size: Size) -> None:
        self._size = size
        self._is_masked = np.zeros(_GRID_SIZE**2, np.bool_)

    def contains(self, xy: Array) -> Bools:
        """Return (N,) whether each of the pixels `xy` (N, 2) is masked."""
        return np.asarray(self._is_masked[compute_grid_cell_indices(xy, self._size, _GRID_SIZE)])

    def add_region(self, xy: Array) -> None:
        """Mask the cells of the (N, 2) pixels `xy`, and their neighbours."""
        region = np.zeros((_GRID_SIZE, _GRID_SIZE), np.uint8)
        region.flat[compute_grid_cell_indices(xy, self._size, _GRID_SIZE)] = 1
        self._is_masked |= cv2.dilate(region, np.ones((3, 3), np.uint8)).ravel() > 0

    def update_cells(
        self, corners: Array, pyramid: StackedPyramid, previous: StackedPyramid
    ) -> None:
        """Mask the `corners` of `pyramid` that `previous` has at the same pixel; unmask the others.

        The camera must have moved between the two images.
        """
        xy = np.ascontiguousarray(corners, np.float32)
        affines, levels = (
            np.tile(np.eye(2, dtype=np.float32), (len(xy), 1, 1)),
            np.zeros(len(xy), np.int32),
        )
        aligned = align_patches(pyramid, previous, xy, xy, affines, levels, _MIN_CORRELATION)
        is_stationary = np.hypot(*(aligned[:, :2] - xy).T) < STATIONARY_TOLERANCE_PX / 2
        is_stationary &= aligned[:, 2] < _MAX_POSITION_STD_PX
        self._is_masked[compute_grid_cell_indices(xy, self._size, _GRID_SIZE)] = is_stationary


def compute_coverage(xy: Array, size: Size) -> int:
    """Return the number of coarse cells of an image of `size` that contain one of `xy`."""
    return int(
        np.count_nonzero(np.bincount(compute_grid_cell_indices(xy, size, _COVERAGE_GRID_SIZE)))
    )


def is_more_extensive(xy: Array, other_xy: Array, size: Size) -> bool:
    """Return whether `xy` covers more coarse cells than `other_xy`, or spans a larger area."""
    other_coverage = compute_coverage(other_xy, size)
    if compute_coverage(xy, size) > other_coverage:
        return True
    if len(xy) < _MIN_HULL_POINT_COUNT:
        return False
    area, other_area = (
        cv2.contourArea(cv2.convexHull(p.astype(np.float32))) for p in (xy, other_xy)
    )
    cell_area = size[0] * size[1] / _COVERAGE_GRID_SIZE**2
    return bool(area > min(other_area, other_coverage * cell_area))


def remove_stationary_minority(matches: Matches) -> Matches:
    """Remove the stationary matches, if the moving ones cover more of the image."""
    offsets_px = np.abs(matches.xy_b - matches.xy_a).max(axis=1, initial=0)
    is_moving, size = offsets_px > STATIONARY_TOLERANCE_PX / 2, matches.view_a.size
    is_minority = is_more_extensive(matches.xy_a[is_moving], matches.xy_a[~is_moving], size)
    return matches.select(is_moving) if is_minority else matches
