"""Lucas-Kanade alignment of small patches, invariant to gain and offset.

Image a's patch is resampled once, into the shape that it has in b. The search in b is then a pure
translation, with one set of bilinear weights for the entire patch, and one SIMD vector per row.
"""

import math
from typing import Any

import numpy as np

from corr_ros.core import simd_float
from corr_ros.core.jit import compile_borrowing_kernel, compile_fast_kernel
from corr_ros.core.simd import allocate_aligned_bytes, prefetch
from corr_ros.core.simd_float import FLOAT_LANE_COUNT
from corr_ros.geometry.arrays import Array, Bytes
from corr_ros.matching.stacked_pyramid import LEVEL_COUNT, PAD_PX, StackedPyramid

LevelLayout = tuple[int, int, int]  # first row in the stack, width, height
Point = tuple[float, float]
Affine = tuple[float, float, float, float]  # a 2x2 matrix by rows
# x, y, correlation (0 on failure), and the xx, xy and yy of a covariance that attributes the entire
# residual to position error.
PatchAlignment = tuple[float, float, float, float, float, float]

PATCH_SIDE = 12  # of the sampled patch; its outer ring serves only the gradients
_HALF_SIDE_PX = (PATCH_SIDE - 1) / 2
_AREA = PATCH_SIDE * FLOAT_LANE_COUNT
_FIRST, _LAST = FLOAT_LANE_COUNT, _AREA - FLOAT_LANE_COUNT
_TEMPLATE, _GRADIENT_X, _GRADIENT_Y, _WEIGHTED = range(0, 4 * _AREA, _AREA)  # scratch offsets
_MIDDLE = _AREA // 2 + PATCH_SIDE // 2
MIN_CONTRAST = 1.5  # standard deviation in grey levels; JPEG block artefacts have less
MAX_ITERATIONS = 8
# Constants of `solve_shift` are float32, because CUDA kernels call it too.
_CONVERGED_PX2 = np.float32(0.05**2)
# The least useful gain of correlation, over the square of its deficit: mismatches stop early.
_MIN_RELATIVE_GAIN = np.float32(0.04)
_MIN_STEP_GAIN, _MAX_STEP_GAIN = np.float32(0.5), np.float32(2)
_EPSILON, _TWO = np.float32(1e-12), np.float32(2)
MAX_SHIFT_PX = 3.0  # on each level
VARIANCE_FLOOR = 1e-3
DAMPING, MIN_DAMPING = 0.01, 1e-6  # so that a point on an edge does not slide along it

_Y, _X = (
    axis.ravel().astype(np.float32)
    for axis in np.mgrid[:PATCH_SIDE, :FLOAT_LANE_COUNT] - _HALF_SIDE_PX
)
WINDOW = np.exp(-(_X * _X + _Y * _Y) / 32) * (np.maximum(abs(_X), abs(_Y)) < _HALF_SIDE_PX)
WINDOW = (WINDOW / WINDOW.sum()).astype(np.float32)


@compile_borrowing_kernel
def _sample_template(
    stack: Bytes,
    level: LevelLayout,
    x: float,
    y: float,
    inverse: Affine,
    gain: float,
    scratch: Array,
) -> bool:
    """Sample the template around (x, y) with the axes `gain * inverse`; return False if out of
    bounds.
    """
    a, b, c, d = gain * inverse[0], gain * inverse[1], gain * inverse[2], gain * inverse[3]
    radius_px = _HALF_SIDE_PX * max(abs(a) + abs(b), abs(c) + abs(d)) + 2 - PAD_PX
    if not (min(x, y) >= radius_px and x + radius_px < level[1] and y + radius_px < level[2]):
        return False
    stride = stack.shape[1]
    if _HALF_SIDE_PX * max(abs(a - 1) + abs(b), abs(c) + abs(d - 1)) < 0.5:
        _sample_upright(
            stack, x - _HALF_SIDE_PX + PAD_PX, y - _HALF_SIDE_PX + level[0], (a, b, c, d), scratch
        )
        return True
    margin = int(radius_px) + PAD_PX + 1  # keeps all offsets positive
    origin = (level[0] + int(y) - margin) * stride + PAD_PX + int(x) - margin
    for offset in range(0, _AREA, FLOAT_LANE_COUNT):
        offset_x, offset_y = simd_float.load(_X, 0), simd_float.load(_Y, offset)
        u = x - int(x) + margin + a * offset_x + b * offset_y
        v = y - int(y) + margin + c * offset_x + d * offset_y
        column, row = simd_float.floor(u), simd_float.floor(v)
        offsets = row * stride + column
        p00, p01 = simd_float.load_pairs(stack, origin, offsets, PATCH_SIDE)
        p10, p11 = simd_float.load_pairs(stack, origin + stride, offsets, PATCH_SIDE)
        top, bottom = p00 + (u - column) * (p01 - p00), p10 + (u - column) * (p11 - p10)
        simd_float.store(scratch, _TEMPLATE + offset, top + (v - row) * (bottom - top))
    return True


@compile_borrowing_kernel
def _sample_upright(stack: Bytes, left: float, upper: float, axes: Affine, scratch: Array) -> None:
    """Sample a patch whose samples are all within a pixel of the grid, as between video frames.

    The same interpolation is then a blend of complete rows, and needs no gather loads.
    """
    column, row, stride = int(left + 0.5), int(upper + 0.5), stack.shape[1]

    def interpolate(before: Any, middle: Any, after: Any, shift: Any) -> Any:
        curvature = simd_float.absolute(shift) * (before + after - 2 * middle)
        return middle + 0.5 * (shift * (after - before) + curvature)

    def interpolate_row(offset: int, shift: Any) -> Any:
        before, after = simd_float.load(stack, offset - 1), simd_float.load(stack, offset + 1)
        return interpolate(before, simd_float.load(stack, offset), after, shift)

    for i in range(PATCH_SIDE):
        offset_x, offset = simd_float.load(_X, 0), (row + i) * stride + column
        u = left - column + axes[1] * (i - _HALF_SIDE_PX) + (axes[0] - 1) * offset_x
        v = upper - row + (axes[3] - 1) * (i - _HALF_SIDE_PX) + axes[2] * offset_x
        values = interpolate(
            interpolate_row(offset - stride, u),
            interpolate_row(offset, u),
            interpolate_row(offset + stride, u),
            v,
        )
        simd_float.store(scratch, _TEMPLATE + i * FLOAT_LANE_COUNT, values)


@compile_borrowing_kernel
def _prepare_template(scratch: Array) -> tuple[float, float, float, float]:
    """Weight the template and its gradients, with gain and offset projected out.

    Return the template's variance and the Hessian's xx, xy and yy.
    """
    zero, centre = simd_float.splat(0), scratch[_TEMPLATE + _MIDDLE]
    total = total_x = total_y = square = product_x = product_y = zero
    for offset in range(_FIRST, _LAST, FLOAT_LANE_COUNT):
        value, window = (
            simd_float.load(scratch, _TEMPLATE + offset) - centre,
            simd_float.load(WINDOW, offset),
        )
        gx = 0.5 * (simd_float.load(scratch, offset + 1) - simd_float.load(scratch, offset - 1))
        gy = 0.5 * (
            simd_float.load(scratch, offset + FLOAT_LANE_COUNT)
            - simd_float.load(scratch, offset - FLOAT_LANE_COUNT)
        )
        simd_float.store(scratch, _GRADIENT_X + offset, gx)
        simd_float.store(scratch, _GRADIENT_Y + offset, gy)
        weighted = window * value
        total, total_x, total_y = total + weighted, total_x + window * gx, total_y + window * gy
        square, product_x, product_y = (
            square + weighted * value,
            product_x + weighted * gx,
            product_y + weighted * gy,
        )
    mean, mean_x, mean_y = (
        simd_float.sum_lanes(total),
        simd_float.sum_lanes(total_x),
        simd_float.sum_lanes(total_y),
    )
    variance = max(simd_float.sum_lanes(square) - mean * mean, 0) + VARIANCE_FLOOR
    slope_x = (simd_float.sum_lanes(product_x) - mean * mean_x) / variance
    slope_y = (simd_float.sum_lanes(product_y) - mean * mean_y) / variance
    xx = xy = yy = zero
    for offset in range(_FIRST, _LAST, FLOAT_LANE_COUNT):
        value = simd_float.load(scratch, _TEMPLATE + offset) - (centre + mean)
        gx = simd_float.load(scratch, _GRADIENT_X + offset) - mean_x - slope_x * value
        gy = simd_float.load(scratch, _GRADIENT_Y + offset) - mean_y - slope_y * value
        window = simd_float.load(WINDOW, offset)
        weighted_x, weighted_y = window * gx, window * gy
        simd_float.store(scratch, _GRADIENT_X + offset, weighted_x)
        simd_float.store(scratch, _GRADIENT_Y + offset, weighted_y)
        simd_float.store(scratch, _WEIGHTED + offset, window * value)
        xx, xy, yy = xx + weighted_x * gx, xy + weighted_x * gy, yy + weighted_y * gy
    return variance, simd_float.sum_lanes(xx), simd_float.sum_lanes(xy), simd_float.sum_lanes(yy)


@compile_borrowing_kernel
def _correlate_patch(
    stack: Bytes, top: int, x: float, y: float, scratch: Array
) -> tuple[float, float, float, float]:
    """Return the products of the patch at (x, y) with both gradients and the template, and its
    variance.
    """
    left, upper, stride = x - _HALF_SIDE_PX + PAD_PX, y - _HALF_SIDE_PX + top, stack.shape[1]
    start, fx, fy = int(upper) * stride + int(left), left - int(left), upper - int(upper)
    centre = stack[int(upper) + PATCH_SIDE // 2, int(left) + PATCH_SIDE // 2]

    def interpolate_row(row: int) -> Any:
        offset = start + row * stride
        return (
            (1 - fx) * simd_float.load(stack, offset)
            - centre
            + fx * simd_float.load(stack, offset + 1)
        )

    product_x = product_y = template_product = total = square = simd_float.splat(0)
    below = interpolate_row(1)
    for row in range(1, PATCH_SIDE - 1):
        above, below, offset = below, interpolate_row(row + 1), row * FLOAT_LANE_COUNT
        value = above + fy * (below - above)
        weighted = simd_float.load(WINDOW, offset) * value
        product_x = product_x + simd_float.load(scratch, _GRADIENT_X + offset) * value
        product_y = product_y + simd_float.load(scratch, _GRADIENT_Y + offset) * value
        template_product = template_product + simd_float.load(scratch, _WEIGHTED + offset) * value
        total, square = total + weighted, square + weighted * value
    variance = simd_float.sum_lanes(square) - simd_float.sum_lanes(total) ** 2 + VARIANCE_FLOOR
    return (
        simd_float.sum_lanes(product_x),
        simd_float.sum_lanes(product_y),
        simd_float.sum_lanes(template_product),
        variance,
    )


@compile_borrowing_kernel
def solve_shift(
    products: tuple[Any, Any, Any, Any],
    template_moments: tuple[Any, Any, Any, Any],
    previous_step: tuple[Any, Any, Any],
) -> tuple[tuple[Any, Any, Any], Any, bool]:
    """Return a step from `_correlate_patch`'s `products`, the correlation before it, and whether
    it is the last.

    `template_moments` are the variance and the Hessian. A step is the Gauss-Newton x and y, and a
    secant estimate of their gain: noise and aliasing bias the template's gradients.
    """
    product_x, product_y, template_product, patch_variance = products
    (variance, xx, xy, yy), (last_x, last_y, gain) = template_moments, previous_step
    norm = math.sqrt(variance * patch_variance)
    scale = variance / (norm * (xx * yy - xy * xy))
    x, y = scale * (yy * product_x - xy * product_y), scale * (xx * product_y - xy * product_x)
    last_squared = last_x * last_x + last_y * last_y + _EPSILON
    gain *= last_squared / max(last_squared - last_x * x - last_y * y, _EPSILON)
    gain = min(max(gain, _MIN_STEP_GAIN), _MAX_STEP_GAIN)
    cost_decrease = gain * (x * product_x + y * product_y) / _TWO  # in the unit of `norm`
    cost = norm - template_product
    is_insignificant = cost_decrease * norm < _MIN_RELATIVE_GAIN * cost * cost
    is_small = gain * gain * (x * x + y * y) < _CONVERGED_PX2
    return (x, y, gain), template_product / norm, is_insignificant or is_small


@compile_borrowing_kernel
def _search_level(
    stack: Bytes, level: LevelLayout, x0: float, y0: float, scratch: Array
) -> PatchAlignment:
    """Align the template from (`x0`, `y0`), in pixels of `level`."""
    failure = x0, y0, 0.0, np.inf, 0.0, np.inf
    if not (-1 <= x0 <= level[1] and -1 <= y0 <= level[2]):
        return failure
    variance, xx, xy, yy = _prepare_template(scratch)
    if variance < MIN_CONTRAST**2:
        return failure
    damping = DAMPING * (xx + yy) + MIN_DAMPING
    xx, yy = xx + damping, yy + damping
    determinant = xx * yy - xy * xy
    x, y, correlation, step = x0, y0, 0.0, (0.0, 0.0, 1.0)
    for _ in range(MAX_ITERATIONS):
        products = _correlate_patch(stack, level[0], x, y, scratch)
        step, correlation, has_converged = solve_shift(products, (variance, xx, xy, yy), step)
        x, y = x - step[2] * step[0], y - step[2] * step[1]
        if not (x - x0) ** 2 + (y - y0) ** 2 < MAX_SHIFT_PX**2:
            return failure
        if has_converged:
            break
    covariance_scale = 2 * max(1 - correlation, 0.0) * variance / determinant
    return x, y, correlation, covariance_scale * yy, -covariance_scale * xy, covariance_scale * xx


@compile_fast_kernel
def allocate_scratch() -> Array:
    return allocate_aligned_bytes(4 * 4 * _AREA).view(np.float32)


@compile_borrowing_kernel
def _get_level_layout(layout: Array, index: int) -> LevelLayout:
    return layout[index, 0], layout[index, 1], layout[index, 2]


@compile_borrowing_kernel
def invert_affine(b_from_a: Affine) -> tuple[Affine, int]:
    """Return the inverse of `b_from_a`, and the octaves by which b is larger; LEVEL_COUNT if out of
    range.
    """
    a, b, c, d = b_from_a
    area = a * d - b * c
    octaves = -3 if 1 / 64 < area < 64 else LEVEL_COUNT
    for bound in (1 / 32, 1 / 8, 1 / 2, 2.0, 8.0, 32.0):
        octaves += octaves < LEVEL_COUNT and area >= bound
    return (d / area, -b / area, -c / area, a / area), octaves


@compile_borrowing_kernel
def _sample_level_template(
    pyramid: StackedPyramid, xy: Point, inverse: Affine, octaves: int, level: int, scratch: Array
) -> bool:
    """Sample a's patch as it would appear on `level` of b."""
    level_a = min(max(level - octaves, 0), LEVEL_COUNT - 1)
    step = float(1 << level_a)
    stack, layout = pyramid
    return _sample_template(
        stack,
        _get_level_layout(layout, level_a),
        xy[0] / step,
        xy[1] / step,
        inverse,
        (1 << level) / step,
        scratch,
    )


@compile_borrowing_kernel
def _prefetch_patch(pyramid: StackedPyramid, xy: Point) -> None:
    """Request the rows around `xy` on level 0, which arrive while a coarser level is aligned."""
    stack, layout = pyramid
    centre = (layout[0, 0] + int(xy[1])) * stack.shape[1] + PAD_PX + int(xy[0])
    for row in range(-PATCH_SIDE // 2, PATCH_SIDE // 2 + 2):
        prefetch(stack, centre + row * stack.shape[1])


@compile_borrowing_kernel
def align_patch(
    pyramid_a: StackedPyramid,
    pyramid_b: StackedPyramid,
    xy_a: Point,
    xy_b: Point,
    b_from_a: Affine,
    first_level: int,
    min_correlation: float,
    scratch: Array,
) -> PatchAlignment:
    """Align the patch at `xy_a` from `xy_b`, coarse to fine from `first_level` of b.

    Positions are in level-0 pixels. A level's result is used only if it reaches `min_correlation`.
    """
    best = xy_b[0], xy_b[1], 0.0, np.inf, 0.0, np.inf
    inverse, octaves = invert_affine(b_from_a)
    finest, (stack, layout) = max(octaves, 0), pyramid_b
    _prefetch_patch(pyramid_a, xy_a)
    for level in range(min(max(first_level, finest), LEVEL_COUNT - 1), finest - 1, -1):
        if not _sample_level_template(pyramid_a, xy_a, inverse, octaves, level, scratch):
            continue
        step = float(1 << level)
        x, y, correlation, xx, xy, yy = _search_level(
            stack, _get_level_layout(layout, level), best[0] / step, best[1] / step, scratch
        )
        area = step * step
        if correlation >= min_correlation and (xx + yy) * area < 4 * (best[3] + best[5]):
            best = x * step, y * step, correlation, xx * area, xy * area, yy * area
    return best


@compile_borrowing_kernel
def correlate_along_path(
    pyramid_a: StackedPyramid,
    pyramid_b: StackedPyramid,
    xy_a: Point,
    path_b: Array,
    b_from_a: Affine,
    level: int,
    scratch: Array,
) -> None:
    """Fill the third column of `path_b` (N, 3) with the correlation at each row's (x, y), or with
    -1.
    """
    inverse, octaves = invert_affine(b_from_a)
    stack, layout = pyramid_b
    has_template = octaves < LEVEL_COUNT and _sample_level_template(
        pyramid_a, xy_a, inverse, octaves, level, scratch
    )
    variance = _prepare_template(scratch)[0] if has_template else 0.0
    for i in range(len(path_b)):
        x, y, path_b[i, 2] = path_b[i, 0] / (1 << level), path_b[i, 1] / (1 << level), -1.0
        if variance > 0 and 0 <= x < layout[level, 1] and 0 <= y < layout[level, 2]:
            _, _, template_product, patch_variance = _correlate_patch(
                stack, layout[level, 0], x, y, scratch
            )
            path_b[i, 2] = template_product / np.sqrt(variance * patch_variance)


@compile_fast_kernel
def align_patches(
    pyramid_a: StackedPyramid,
    pyramid_b: StackedPyramid,
    xy_a: Array,
    xy_b: Array,
    affines: Array,
    first_levels: Array,
    min_correlation: float,
) -> Array:
    """Return (M, 3): each refined position in b and its standard error in pixels, infinite on
    failure.

    `xy_a` and the initial `xy_b` are (M, 2), `affines` (M, 2, 2) and `first_levels` (M,).
    """
    results, scratch = np.empty((len(xy_a), 3), np.float32), allocate_scratch()
    for m in range(len(xy_a)):
        x, y, _, xx, _, yy = align_patch(
            pyramid_a,
            pyramid_b,
            (np.float64(xy_a[m, 0]), np.float64(xy_a[m, 1])),
            (np.float64(xy_b[m, 0]), np.float64(xy_b[m, 1])),
            (affines[m, 0, 0], affines[m, 0, 1], affines[m, 1, 0], affines[m, 1, 1]),
            first_levels[m],
            min_correlation,
            scratch,
        )
        results[m, 0], results[m, 1], results[m, 2] = x, y, np.sqrt(xx + yy)
    return results
