"""Detection of intrinsics that were calibrated at another image resolution.

A lens is centred on its sensor to within a few percent, so twice the principal point estimates
the size of the calibrated image. Cropping also moves the principal point, but rarely by the same
factor on both axes.
"""

import math
from functools import lru_cache

from corr_ros.geometry.arrays import Size

_VIDEO_MODES = (
    *((320, 240), (424, 240), (480, 270), (640, 360), (640, 400), (640, 480), (672, 376)),
    *((752, 480), (800, 600), (848, 480), (960, 540), (1024, 768), (1280, 720), (1280, 800)),
    *((1280, 960), (1280, 1024), (1440, 1080), (1600, 1200), (1920, 1080), (1920, 1200)),
    *((2048, 1536), (2208, 1242), (2560, 1440), (2592, 1944), (3840, 2160)),
)
# The bounds below are natural logarithms of size ratios.
_MAX_DECENTRING = 0.07
_MIN_MODE_CHANGE = 0.15
_MIN_SCALE_WITH_SIZE = math.log(1.4)
_MAX_ANISOTROPY = 0.2


@lru_cache(maxsize=16)
def find_other_resolution(cx: float, cy: float, size: Size, has_size: bool) -> Size | None:
    """Return the resolution that (`cx`, `cy`) implies, if that contradicts the image's `size`.

    `has_size` means that the calibration specifies `size` itself. That is evidence of a crop, so
    a larger deviation is required.
    """
    implied_size = round(2 * cx + 1), round(2 * cy + 1)
    if min(implied_size) <= 0:  # only a crop moves the principal point above or left of the image
        return None if has_size else implied_size
    scale_x, scale_y = (math.log(a / b) for a, b in zip(implied_size, size, strict=True))
    smaller, larger = sorted((abs(scale_x), abs(scale_y)))

    def is_implied(candidate: Size) -> bool:
        ratios = (a / b for a, b in zip(implied_size, candidate, strict=True))
        return all(abs(math.log(ratio)) < _MAX_DECENTRING for ratio in ratios)

    is_transposed = is_implied((size[1], size[0])) and smaller > _MIN_MODE_CHANGE
    is_other_mode = size in _VIDEO_MODES and any(map(is_implied, _VIDEO_MODES))
    if has_size:
        is_scaled = smaller > _MIN_SCALE_WITH_SIZE and abs(scale_x - scale_y) < _MAX_ANISOTROPY
        is_other_mode &= smaller > _MIN_MODE_CHANGE
    else:
        is_scaled = smaller > _MIN_MODE_CHANGE and scale_x * scale_y > 0
        is_scaled |= max(scale_x, scale_y) > math.log(2)  # outside the image
        is_scaled |= abs(min(scale_x, scale_y) + math.log(2)) < _MAX_DECENTRING  # two views
        is_other_mode &= larger > _MIN_MODE_CHANGE
    return implied_size if is_scaled or is_transposed or is_other_mode else None
