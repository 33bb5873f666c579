"""The local affine map of each accepted match, as `fit_local_affines` computes it on the CPU."""

import math
from typing import NamedTuple

import numpy as np
from numba import cuda

from corr_ros.core.jit import compile_kernel
from corr_ros.frontend.cuda.frame import DeviceFrame
from corr_ros.frontend.cuda.intrinsics import DeviceArray, rescale_coordinate
from corr_ros.frontend.cuda.sorting import plan_stable_sort
from corr_ros.frontend.cuda.steps import (
    DeviceBuffer,
    DeviceStep,
    Launch,
    count_blocks,
    declare_buffer,
    declare_table,
    launch_threads,
)
from corr_ros.geometry.arrays import Size
from corr_ros.matching.local_affine import MIN_CELL_PX, NEIGHBOUR_CAPACITY, compute_grid, fit_cell
from corr_ros.matching.refine import PATCH_PER_LEVEL_PX
from corr_ros.matching.stacked_pyramid import LEVEL_COUNT

_CELLS_PER_BLOCK = 4  # the threads diverge, so full warps would only take longer


class DeviceMatches(NamedTuple):
    """One row per feature of a, in the image's pixels. Rows with a zero score are undefined."""

    scores: DeviceBuffer
    xy_a: DeviceBuffer
    xy_b: DeviceBuffer
    first_levels: DeviceBuffer
    affines: DeviceBuffer


@compile_kernel
def gather_matches(
    scores: DeviceArray,
    indices_b: DeviceArray,
    match_count: DeviceArray,
    keypoints_a: DeviceArray,
    sizes_a_px: DeviceArray,
    angles_a_rad: DeviceArray,
    keypoints_b: DeviceArray,
    sizes_b_px: DeviceArray,
    angles_b_rad: DeviceArray,
    ratios: DeviceArray,
    width: int,
    height: int,
    xy_a: DeviceArray,
    xy_b: DeviceArray,
    first_levels: DeviceArray,
    similarities: DeviceArray,
    cells: DeviceArray,
) -> None:
    """One thread per feature of a. `ratios` scale x and y from the view to the image."""
    match = cuda.grid(1)
    if match >= len(scores):
        return
    if scores[match] == 0:
        cells[match] = -1
        return
    index_b, one = indices_b[match], np.float32(1)
    for axis in range(2):
        xy_a[match, axis] = rescale_coordinate(keypoints_a[match, axis], ratios[axis])
        xy_b[match, axis] = rescale_coordinate(keypoints_b[index_b, axis], ratios[axis])
    patch_a_px = max(sizes_a_px[match], one) * ratios[0]
    patch_b_px = max(sizes_b_px[index_b], one) * ratios[0]
    scale, rotation_rad = patch_b_px / patch_a_px, angles_b_rad[index_b] - angles_a_rad[match]
    similarities[match, 0] = scale * np.float32(math.cos(rotation_rad))
    similarities[match, 1] = scale * np.float32(math.sin(rotation_rad))
    first_level = 0
    for level in range(1, LEVEL_COUNT):
        if patch_b_px >= np.float32(PATCH_PER_LEVEL_PX / 2 * (1 << level)):
            first_level = level
    cell_px, column_count, row_count = compute_grid(width, height, match_count[0])
    column = max(min(int(xy_a[match, 0] / np.float32(cell_px)), column_count - 1), 0)
    row = max(min(int(xy_a[match, 1] / np.float32(cell_px)), row_count - 1), 0)
    first_levels[match], cells[match] = first_level, row * column_count + column


@compile_kernel
def fit_cells(
    match_count: DeviceArray,
    xy_a: DeviceArray,
    xy_b: DeviceArray,
    similarities: DeviceArray,
    order: DeviceArray,
    starts: DeviceArray,
    width: int,
    height: int,
    affines: DeviceArray,
) -> None:
    """One thread per cell."""
    neighbours = cuda.local.array((4, NEIGHBOUR_CAPACITY), np.float64)
    model = cuda.local.array((2, 3), np.float64)
    _, column_count, row_count = compute_grid(width, height, max(match_count[0], 1))
    cell, used_starts = cuda.grid(1), starts[: column_count * row_count + 1]
    if cell < column_count * row_count:
        fit_cell(
            xy_a,
            xy_b,
            similarities,
            order,
            used_starts,
            column_count,
            cell,
            neighbours,
            model,
            affines,
        )


def plan_affines(
    a: DeviceFrame,
    b: DeviceFrame,
    accepted: tuple[DeviceBuffer, DeviceBuffer, DeviceBuffer],
    view_size: Size,
    image_size: Size,
) -> tuple[list[DeviceStep], DeviceMatches]:
    """`accepted` is the score and the index in b of each feature of a, and the match count."""
    (scores, _, match_count), capacity = accepted, a.capacity
    cell_capacity = math.prod(int(length / MIN_CELL_PX) + 1 for length in image_size)
    xy_a, xy_b, similarities = (declare_buffer(np.float32, capacity, 2) for _ in range(3))
    first_levels, cells, order = (declare_buffer(np.int32, capacity) for _ in range(3))
    starts = declare_buffer(np.int32, cell_capacity + 1)
    affines = declare_buffer(np.float32, capacity, 2, 2)
    fit_arguments = match_count, xy_a, xy_b, similarities, order, starts, *image_size, affines
    fit_grid = count_blocks(cell_capacity, _CELLS_PER_BLOCK), 1
    steps: list[DeviceStep] = [
        launch_threads(
            gather_matches,
            capacity,
            *(*accepted, a.xy, a.sizes_px, a.angles_rad, b.xy, b.sizes_px, b.angles_rad),
            *(declare_table(np.divide(image_size, view_size), np.float32), *image_size),
            *(xy_a, xy_b, first_levels, similarities, cells),
        ),
        *plan_stable_sort(cells, order, starts),
        Launch(fit_cells, fit_grid, _CELLS_PER_BLOCK, fit_arguments),
    ]
    return steps, DeviceMatches(scores, xy_a, xy_b, first_levels, affines)
