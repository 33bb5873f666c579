"""`patch_alignment.align_patch` with one warp per match, in float32 throughout."""

import math
from typing import Any, TypeAlias

import numpy as np
from numba import cuda

from corr_ros.core.jit import compile_kernel
from corr_ros.frontend.cuda.affines import DeviceMatches
from corr_ros.frontend.cuda.intrinsics import ALL_LANES, DeviceArray, load_int, sum_warp
from corr_ros.frontend.cuda.octaves import FIRST_ROW, HEIGHT, WIDTH, DeviceOctaves
from corr_ros.frontend.cuda.steps import (
    BLOCK_SIZE,
    WARP_SIZE,
    DeviceBuffer,
    DeviceStep,
    declare_table,
    launch_threads,
)
from corr_ros.matching import patch_alignment
from corr_ros.matching.patch_alignment import MAX_ITERATIONS, PATCH_SIDE, invert_affine, solve_shift
from corr_ros.matching.stacked_pyramid import LEVEL_COUNT, PAD_PX

Float: TypeAlias = np.float32

_WARPS_PER_BLOCK = BLOCK_SIZE // WARP_SIZE
_AREA = PATCH_SIDE * PATCH_SIDE
_INNER_SIDE = PATCH_SIDE - 2
# Each of 25 lanes holds a 2x2 block of the inner 10x10 samples. The other lanes have weight 0.
_LANE_COLUMNS, _LANE_SAMPLES = _INNER_SIDE // 2, 4
_WINDOW, _GRADIENT_X, _GRADIENT_Y, _TEMPLATE = range(4)  # rows of a lane's `terms`

# A Python float would promote the arithmetic to float64, which runs at 1/32 rate or less on Jetson.
_ZERO, _ONE_HALF, _ONE, _INFINITY = Float(0), Float(0.5), Float(1), Float(np.inf)
_HALF_SIDE_PX = Float((PATCH_SIDE - 1) / 2)
_MIN_VARIANCE = Float(patch_alignment.MIN_CONTRAST**2)
_MAX_SHIFT_PX2 = Float(patch_alignment.MAX_SHIFT_PX**2)
_VARIANCE_FLOOR = Float(patch_alignment.VARIANCE_FLOOR)
_DAMPING, _MIN_DAMPING = Float(patch_alignment.DAMPING), Float(patch_alignment.MIN_DAMPING)


@compile_kernel
def _interpolate(stack: DeviceArray, index: int, stride: int, u: Float, v: Float) -> Float:
    """The bilinear sample at the fractions (`u`, `v`) right of and below `index`."""
    p00, p01 = Float(load_int(stack, index)), Float(load_int(stack, index + 1))
    p10, p11 = Float(load_int(stack, index + stride)), Float(load_int(stack, index + stride + 1))
    upper, lower = p00 + u * (p01 - p00), p10 + u * (p11 - p10)
    return upper + v * (lower - upper)


@compile_kernel
def _split_coordinate(coordinate: Float) -> tuple[Any, Float]:
    """The floor of `coordinate`, and the fraction above it."""
    floor = Float(math.floor(coordinate))
    return np.int32(floor), coordinate - floor


@compile_kernel
def _get_lane_origin(lane: int) -> tuple[int, int]:
    """The column and row, in the 12x12 patch, of the first sample of `lane`."""
    block = min(lane, _LANE_COLUMNS * _LANE_COLUMNS - 1)
    return 1 + 2 * (block % _LANE_COLUMNS), 1 + 2 * (block // _LANE_COLUMNS)


@compile_kernel
def _sample_template(
    stack: DeviceArray,
    stride: int,
    level: DeviceArray,
    x: Float,
    y: Float,
    inverse: DeviceArray,
    gain: Float,
    lane: int,
    template: DeviceArray,
) -> bool:
    """Fills `template` with the patch at (`x`, `y`), unless the patch exceeds the padding."""
    a, b, c, d = gain * inverse[0], gain * inverse[1], gain * inverse[2], gain * inverse[3]
    radius_px = _HALF_SIDE_PX * max(abs(a) + abs(b), abs(c) + abs(d)) + Float(2 - PAD_PX)
    is_inside = x + radius_px < Float(level[WIDTH]) and y + radius_px < Float(level[HEIGHT])
    if not (is_inside and min(x, y) >= radius_px):
        return False
    (column, fraction_x), (row, fraction_y) = _split_coordinate(x), _split_coordinate(y)
    origin = (level[FIRST_ROW] + row) * stride + PAD_PX + column
    cuda.syncwarp(ALL_LANES)
    for sample in range(lane, _AREA, WARP_SIZE):
        patch_x = Float(np.int32(sample % PATCH_SIDE)) - _HALF_SIDE_PX
        patch_y = Float(np.int32(sample // PATCH_SIDE)) - _HALF_SIDE_PX
        offset_x, u = _split_coordinate(fraction_x + a * patch_x + b * patch_y)
        offset_y, v = _split_coordinate(fraction_y + c * patch_x + d * patch_y)
        template[sample] = _interpolate(stack, origin + offset_y * stride + offset_x, stride, u, v)
    cuda.syncwarp(ALL_LANES)
    return True


@compile_kernel
def _prepare_terms(
    template: DeviceArray, lane: int, terms: DeviceArray
) -> tuple[Float, Float, Float, Float]:
    """Fills `terms` with the weighted template and gradients, with gain and offset projected out.

    Returns the template's variance and the Hessian's xx, xy and yy.
    """
    column, row = _get_lane_origin(lane)
    centre = template[_AREA // 2 + PATCH_SIDE // 2]
    total = total_x = total_y = square = product_x = product_y = _ZERO
    for sample in range(_LANE_SAMPLES):
        index = (row + (sample >> 1)) * PATCH_SIDE + column + (sample & 1)
        value, weight = template[index] - centre, terms[_WINDOW, sample]
        gx = _ONE_HALF * (template[index + 1] - template[index - 1])
        gy = _ONE_HALF * (template[index + PATCH_SIDE] - template[index - PATCH_SIDE])
        terms[_GRADIENT_X, sample], terms[_GRADIENT_Y, sample] = gx, gy
        terms[_TEMPLATE, sample], weighted = value, weight * value
        total, total_x, total_y = total + weighted, total_x + weight * gx, total_y + weight * gy
        square += weighted * value
        product_x, product_y = product_x + weighted * gx, product_y + weighted * gy
    mean, mean_x, mean_y = sum_warp(total), sum_warp(total_x), sum_warp(total_y)
    variance = max(sum_warp(square) - mean * mean, _ZERO) + _VARIANCE_FLOOR
    slope_x = (sum_warp(product_x) - mean * mean_x) / variance
    slope_y = (sum_warp(product_y) - mean * mean_y) / variance
    xx = xy = yy = _ZERO
    for sample in range(_LANE_SAMPLES):
        value, weight = terms[_TEMPLATE, sample] - mean, terms[_WINDOW, sample]
        gx = terms[_GRADIENT_X, sample] - mean_x - slope_x * value
        gy = terms[_GRADIENT_Y, sample] - mean_y - slope_y * value
        terms[_GRADIENT_X, sample], terms[_GRADIENT_Y, sample] = weight * gx, weight * gy
        terms[_TEMPLATE, sample] = weight * value
        xx, xy, yy = xx + weight * gx * gx, xy + weight * gx * gy, yy + weight * gy * gy
    return variance, sum_warp(xx), sum_warp(xy), sum_warp(yy)


@compile_kernel
def _correlate_patch(
    stack: DeviceArray, stride: int, top: int, x: Float, y: Float, lane: int, terms: DeviceArray
) -> tuple[Float, Float, Float, Float]:
    """Products of the patch at (`x`, `y`) with both gradients and the template; its variance."""
    (left, u), (upper, v) = (
        _split_coordinate(x - _HALF_SIDE_PX),
        _split_coordinate(y - _HALF_SIDE_PX),
    )
    origin = (top + upper) * stride + PAD_PX + left
    centre = Float(load_int(stack, origin + PATCH_SIDE // 2 * (stride + 1)))
    column, row = _get_lane_origin(lane)
    product_x = product_y = product = total = square = _ZERO
    for sample in range(_LANE_SAMPLES):
        index = origin + (row + (sample >> 1)) * stride + column + (sample & 1)
        value = _interpolate(stack, index, stride, u, v) - centre
        weighted = terms[_WINDOW, sample] * value
        product_x += terms[_GRADIENT_X, sample] * value
        product_y += terms[_GRADIENT_Y, sample] * value
        product += terms[_TEMPLATE, sample] * value
        total, square = total + weighted, square + weighted * value
    mean = sum_warp(total)
    variance = sum_warp(square) - mean * mean + _VARIANCE_FLOOR
    return sum_warp(product_x), sum_warp(product_y), sum_warp(product), variance


@compile_kernel
def _search_level(
    stack: DeviceArray,
    stride: int,
    level: DeviceArray,
    x0: Float,
    y0: Float,
    lane: int,
    template: DeviceArray,
    terms: DeviceArray,
) -> tuple[Float, Float, Float, Float]:
    """The position, the correlation (0 on failure) and the trace of the position's covariance."""
    failure = x0, y0, _ZERO, _INFINITY
    if not (-_ONE <= x0 <= Float(level[WIDTH]) and -_ONE <= y0 <= Float(level[HEIGHT])):
        return failure
    variance, xx, xy, yy = _prepare_terms(template, lane, terms)
    if variance < _MIN_VARIANCE:
        return failure
    damping = _DAMPING * (xx + yy) + _MIN_DAMPING
    xx, yy = xx + damping, yy + damping
    shift_x = shift_y = correlation = _ZERO
    step = _ZERO, _ZERO, _ONE
    for _ in range(MAX_ITERATIONS):
        x, y = x0 + shift_x, y0 + shift_y
        products = _correlate_patch(stack, stride, level[FIRST_ROW], x, y, lane, terms)
        step, correlation, has_converged = solve_shift(products, (variance, xx, xy, yy), step)
        shift_x, shift_y = shift_x - step[2] * step[0], shift_y - step[2] * step[1]
        if not shift_x * shift_x + shift_y * shift_y < _MAX_SHIFT_PX2:
            return failure
        if has_converged:
            break
    covariance_scale = Float(2) * max(_ONE - correlation, _ZERO) * variance / (xx * yy - xy * xy)
    return x0 + shift_x, y0 + shift_y, correlation, covariance_scale * (xx + yy)


@compile_kernel
def align_matches(
    scores: DeviceArray,
    xy_a: DeviceArray,
    xy_b: DeviceArray,
    first_levels: DeviceArray,
    affines: DeviceArray,
    stack_a: DeviceArray,
    stack_b: DeviceArray,
    stride: int,
    layout: DeviceArray,
    window: DeviceArray,
    min_correlation: float,
    refined_xy: DeviceArray,
) -> None:
    """All branches depend only on values that are equal in the lanes of a warp."""
    templates = cuda.shared.array((_WARPS_PER_BLOCK, _AREA), np.float32)
    terms = cuda.local.array((4, _LANE_SAMPLES), np.float32)
    match, lane = cuda.grid(1) // WARP_SIZE, cuda.threadIdx.x % WARP_SIZE
    if match >= len(scores) or scores[match] == 0:
        return
    template = templates[cuda.threadIdx.x // WARP_SIZE]
    for sample in range(_LANE_SAMPLES):
        terms[_WINDOW, sample] = window[sample, lane]
    best_x, best_y, best_trace = xy_b[match, 0], xy_b[match, 1], _INFINITY
    affine = affines[match]
    inverse, octaves = invert_affine((affine[0, 0], affine[0, 1], affine[1, 0], affine[1, 1]))
    finest = max(octaves, 0)
    for level in range(min(max(first_levels[match], finest), LEVEL_COUNT - 1), finest - 1, -1):
        level_a = min(max(level - octaves, 0), LEVEL_COUNT - 1)
        scale_a, step = _ONE / Float(1 << level_a), Float(1 << level)
        x, y, gain = xy_a[match, 0] * scale_a, xy_a[match, 1] * scale_a, step * scale_a
        if not _sample_template(
            stack_a, stride, layout[level_a], x, y, inverse, gain, lane, template
        ):
            continue
        x, y, correlation, trace = _search_level(
            stack_b, stride, layout[level], best_x / step, best_y / step, lane, template, terms
        )
        if correlation >= Float(min_correlation) and trace * step * step < Float(4) * best_trace:
            best_x, best_y, best_trace = x * step, y * step, trace * step * step
    if lane == 0:
        refined_xy[match, 0], refined_xy[match, 1] = best_x, best_y
        scores[match] = scores[match] if best_trace < _INFINITY else _ZERO


def _build_window() -> DeviceBuffer:
    """(_LANE_SAMPLES, WARP_SIZE): the refiner's Gaussian window at the samples of each lane."""
    inner = patch_alignment.WINDOW.reshape(PATCH_SIDE, -1)[1 : PATCH_SIDE - 1, 1 : PATCH_SIDE - 1]
    blocks = inner.reshape(_LANE_COLUMNS, 2, _LANE_COLUMNS, 2).transpose(1, 3, 0, 2)
    weights = blocks.reshape(_LANE_SAMPLES, -1)
    return declare_table(np.pad(weights, ((0, 0), (0, WARP_SIZE - weights.shape[1]))), np.float32)


def plan_alignment(
    matches: DeviceMatches,
    stacks: tuple[DeviceBuffer, DeviceBuffer],
    octaves: DeviceOctaves,
    min_correlation: float,
    refined_xy: DeviceBuffer,
) -> list[DeviceStep]:
    """Fills `refined_xy` in the image's pixels, and zeroes the score of a match that fails."""
    images = *stacks, octaves.stride, octaves.layout
    arguments = *matches, *images, _build_window(), min_correlation, refined_xy
    return [launch_threads(align_matches, len(refined_xy) * WARP_SIZE, *arguments)]
