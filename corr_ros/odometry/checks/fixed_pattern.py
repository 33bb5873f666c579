"""Detection of fine detail that is fixed to the camera across the image, such as projector dots."""

from collections import deque
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np

from corr_ros.core.jit import compile_fast_kernel
from corr_ros.geometry.arrays import Array, Float32s, Floats
from corr_ros.matching.stacked_pyramid import LEVEL_COUNT, StackedPyramid, get_level_image

FIXED_PATTERN_MESSAGE = "a pattern moves with the camera and hides its motion: is a projector on?"

_INTERVAL_NS = 190_000_000
_REFERENCE_COUNT = 5  # intervals between the frames that are compared
_BLOCK_COLUMNS, _BLOCK_ROWS = 6, 4
_FINE_LEVEL, _COARSE_LEVEL = 1, LEVEL_COUNT - 1
_FINE_KERNEL_SIZE, _COARSE_KERNEL_SIZE = 3, 9  # of the high-pass filters
_MIN_FINE_CORRELATION = 0.5
_MIN_CORRELATION_DROP = 0.2  # from the fine band to the coarse one
_MIN_COARSE_SHIFT_PX = 0.5
_MIN_SHIFT_RATIO = 3.0  # of the coarse band's shift to the fine band's
_MIN_EXPLAINED_FRACTION = 0.2  # of the coarse band's change, by that shift
_MIN_BLOCK_FRACTION = 0.4
_NOISE_VARIANCE = 2.0  # of detail that is too faint to track
_REGULARISER = 0.2  # squared grey levels


class _BandPassedFrame:
    """A frame's frequency bands, which are computed on demand."""

    def __init__(self, pyramid: StackedPyramid) -> None:
        self._pyramid = pyramid

    @cached_property
    def fine(self) -> Float32s:
        return _compute_band(self._pyramid, _FINE_LEVEL, _FINE_KERNEL_SIZE)

    @cached_property
    def coarse(self) -> Float32s:
        return _compute_band(self._pyramid, _COARSE_LEVEL, _COARSE_KERNEL_SIZE)


class _ReferenceFrame(NamedTuple):
    stamp_ns: int
    bands: _BandPassedFrame
    pose: Floats


class _BandComparison(NamedTuple):
    """Arrays have one value per image block."""

    correlation: Array
    shift_px: Array  # by one Lucas-Kanade step
    explained_fraction: Array  # of the squared difference, by that shift


class FixedPatternDetector:
    """Detects fine detail that was stationary for a second while the coarse structure moved."""

    def __init__(self) -> None:
        self._references: deque[_ReferenceFrame] = deque(maxlen=_REFERENCE_COUNT)
        self.reference_pose: Floats | None = (
            None  # of the reference frame, if a pattern is detected
        )

    def add_frame(self, pyramid: StackedPyramid, stamp_ns: int, pose: Floats) -> None:
        """Run `detect_pattern` and store the frame as a reference, at most once per interval."""
        if self._references and 0 <= stamp_ns - self._references[-1].stamp_ns < _INTERVAL_NS:
            return
        self._compare_with_reference(bands := _BandPassedFrame(pyramid))
        self._references.append(_ReferenceFrame(stamp_ns, bands, pose))

    def detect_pattern(self, pyramid: StackedPyramid) -> None:
        """Compare `pyramid` with the oldest reference frame, and set `reference_pose`."""
        self._compare_with_reference(_BandPassedFrame(pyramid))

    def _compare_with_reference(self, bands: _BandPassedFrame) -> None:
        self.reference_pose = None
        if not self._references:
            return
        _, reference, pose = self._references[0]
        coarse = _compare_band(bands.coarse, reference.coarse, _COARSE_LEVEL)
        has_shifted = coarse.shift_px > _MIN_COARSE_SHIFT_PX
        has_shifted &= coarse.explained_fraction > _MIN_EXPLAINED_FRACTION
        has_changed = has_shifted | (coarse.correlation < 1 - _MIN_CORRELATION_DROP)
        if has_changed.mean() <= _MIN_BLOCK_FRACTION:
            return
        fine = _compare_band(bands.fine, reference.fine, _FINE_LEVEL)
        is_fixed = has_shifted & (coarse.shift_px > _MIN_SHIFT_RATIO * fine.shift_px)
        is_fixed |= coarse.correlation < fine.correlation - _MIN_CORRELATION_DROP
        is_fixed &= fine.correlation > _MIN_FINE_CORRELATION
        self.reference_pose = pose if is_fixed.mean() > _MIN_BLOCK_FRACTION else None


def _compute_band(pyramid: StackedPyramid, level: int, kernel_size: int) -> Float32s:
    image = get_level_image(pyramid, level).astype(np.float32)
    image -= cv2.blur(image, (kernel_size, kernel_size))
    return image


def _compare_band(a: Float32s, b: Float32s, level: int) -> _BandComparison:
    aa, ab, bb, xx, xy, yy, xt, yt = _compute_block_moments(a, b)
    correlation = ab / (np.sqrt(aa * bb) + _NOISE_VARIANCE)
    xx, yy = xx + _REGULARISER, yy + _REGULARISER
    u, v = np.array([yy * xt - xy * yt, xx * yt - xy * xt]) / (xx * yy - xy * xy)
    explained_fraction = (u * xt + v * yt) / (aa + bb - 2 * ab + _REGULARISER)
    return _BandComparison(correlation, np.hypot(u, v) * (1 << level), explained_fraction)


@compile_fast_kernel
def _compute_block_moments(a: Float32s, b: Float32s) -> Floats:
    """Return (8, blocks) mean products of the images, their mean gradient and their difference."""
    moments = np.zeros((8, _BLOCK_ROWS * _BLOCK_COLUMNS))
    height, width = (a.shape[0] - 2) // _BLOCK_ROWS, (a.shape[1] - 2) // _BLOCK_COLUMNS
    quarter = np.float32(0.25)
    for block in range(moments.shape[1]):
        top, left = 1 + block // _BLOCK_COLUMNS * height, block % _BLOCK_COLUMNS * width
        aa = ab = bb = xx = xy = yy = xt = yt = np.float32(0)
        for row in range(top, top + height):
            a0, a1, a2 = a[row - 1, left:], a[row, left:], a[row + 1, left:]
            b0, b1, b2 = b[row - 1, left:], b[row, left:], b[row + 1, left:]
            for i in range(width):
                p, q = a1[i + 1], b1[i + 1]
                dx = quarter * (a1[i + 2] + b1[i + 2] - a1[i] - b1[i])
                dy = quarter * (a2[i + 1] + b2[i + 1] - a0[i + 1] - b0[i + 1])
                aa, ab, bb = aa + p * p, ab + p * q, bb + q * q
                xx, xy, yy = xx + dx * dx, xy + dx * dy, yy + dy * dy
                xt, yt = xt + dx * (p - q), yt + dy * (p - q)
        for index, total in enumerate((aa, ab, bb, xx, xy, yy, xt, yt)):
            moments[index, block] = total / max(height * width, 1)
    return moments
