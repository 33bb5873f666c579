"""Detection of new landmarks: the strongest FAST corner in each unoccupied grid cell."""

import cv2
import numpy as np

from corr_ros.core.images import pad_image
from corr_ros.core.jit import compile_borrowing_kernel, compile_fast_kernel
from corr_ros.features.fast import compute_fast_scores, find_local_maxima
from corr_ros.frontend.record_dtypes import OBSERVATION_DTYPE
from corr_ros.geometry.arrays import Array, Bools, Bytes, Floats, Size
from corr_ros.matching.stacked_pyramid import StackedPyramid, get_level_image

_PAD_PX = 12
_MARGIN_PX = 17
_FAST_THRESHOLD = 4
_NO_OBSERVATIONS = np.zeros(0, OBSERVATION_DTYPE)


@compile_borrowing_kernel
def _compute_cell_index(x: float, y: float, size: Size, cell_px: int) -> int:
    column, row = min(max(int(x), 0), size[0]) // cell_px, min(max(int(y), 0), size[1]) // cell_px
    return row * (size[0] // cell_px + 1) + column


@compile_fast_kernel
def find_occupied_cells(observations: Array, size: Size, cell_px: int) -> Bools:
    """Return whether each row-major grid cell of an image of `size` has one of `observations`."""
    is_occupied = np.zeros((size[0] // cell_px + 1) * (size[1] // cell_px + 1), np.bool_)
    for observation in observations:
        is_occupied[_compute_cell_index(observation.u, observation.v, size, cell_px)] = True
    return is_occupied


def detect_new_corners(
    pyramid: StackedPyramid, cell_px: int, observations: Array = _NO_OBSERVATIONS
) -> Floats:
    """Return (N, 2) corner pixels in the cells of size `cell_px` that have no `observations`.

    Detection runs on the half-size level of `pyramid`, which has less noise and blur.
    """
    half_size_image = get_level_image(pyramid, 1)
    scores = compute_fast_scores(
        pad_image(half_size_image, _PAD_PX, cv2.BORDER_REFLECT_101), _MARGIN_PX - 1
    )
    corners = find_local_maxima(scores, _MARGIN_PX, _FAST_THRESHOLD)
    width, height = pyramid[1][0, 1:].tolist()
    is_occupied = find_occupied_cells(observations, (width, height), cell_px)
    return _select_strongest_corners(corners, scores, is_occupied, (width, height), cell_px)


@compile_fast_kernel
def _select_strongest_corners(
    corners: Array, scores: Bytes, is_occupied: Bools, size: Size, cell_px: int
) -> Floats:
    """Return the full-size pixel of each free cell's best corner in the padded `scores`."""
    xy, best_scores, count = np.empty((len(is_occupied), 2)), np.zeros(len(is_occupied)), 0
    for i in range(len(corners)):
        x, y = 2.0 * (corners[i, 0] - _PAD_PX), 2.0 * (corners[i, 1] - _PAD_PX)
        cell, score = (
            _compute_cell_index(x, y, size, cell_px),
            scores[corners[i, 1], corners[i, 0]],
        )
        if score >= best_scores[cell] and not is_occupied[cell]:
            best_scores[cell], xy[cell, 0], xy[cell, 1] = score, x, y
    for cell in range(len(xy)):
        xy[count, 0], xy[count, 1] = xy[cell, 0], xy[cell, 1]
        count += best_scores[cell] > 0
    return xy[:count]
