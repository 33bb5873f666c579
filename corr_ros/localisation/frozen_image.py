"""Detection of a camera driver that repeats its last image with new stamps."""

import numpy as np

from corr_ros.geometry.arrays import Bytes

FROZEN_IMAGE_REASON = "the camera repeats one image, which is ignored; check its driver"
_STRIDE_PX = 4
_MIN_CHANGED_FRACTION, _MIN_CHANGED_FRAME_COUNT = 0.25, 5
_MAX_REPETITION_NS = 200_000_000


class FrozenImageDetector:
    """Such a stream would appear to hover.

    A simulator or a video codec also repeats a static view exactly, but its images converge first.
    So a repetition counts only directly after frames that motion or noise has changed throughout.
    """

    def __init__(self) -> None:
        self._pixels: Bytes = np.zeros((0, 0), np.uint8)
        self._stamp_ns = self._changed_frame_count = 0
        self._is_repeating = False

    def is_frozen(self, image: Bytes, stamp_ns: int) -> bool:
        """Add `image` (H, W), and return whether it is a stale repetition."""
        pixels = image[::_STRIDE_PX, ::_STRIDE_PX]
        changed_fraction = (
            np.mean(pixels != self._pixels) if pixels.shape == self._pixels.shape else 1
        )
        if changed_fraction == 0:
            self._is_repeating = True
            is_abrupt = self._changed_frame_count >= _MIN_CHANGED_FRAME_COUNT
            return is_abrupt and stamp_ns - self._stamp_ns > _MAX_REPETITION_NS
        is_successive = changed_fraction > _MIN_CHANGED_FRACTION and not self._is_repeating
        self._changed_frame_count = self._changed_frame_count + 1 if is_successive else 0
        self._pixels, self._stamp_ns, self._is_repeating = pixels.copy(), stamp_ns, False
        return False
