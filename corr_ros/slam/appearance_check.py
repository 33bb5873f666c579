"""Decides from the patches that were found and missed whether two images show the same place.

Look-alike places share most of their texture, so a high inlier fraction proves little. They differ
in some region, where the missing patches form a cluster that chance does not explain.
"""

import numpy as np
from scipy.spatial import KDTree
from scipy.special import bdtrc

from corr_ros.geometry.arrays import Bools, Floats

MIN_INLIER_COUNT = 30

_MIN_INLIER_FRACTION = 0.5
_NEIGHBOUR_COUNT = 8
_MISS_RATE_RANGE = 0.02, 0.3
_SIGNIFICANCE_LEVEL = 2e-5
_MAX_CHANGED_FRACTION = 0.25  # if the odometry confirms the pose
# Otherwise it is proportional to the miss rate above that of sharp images: blur, reflections and
# depth errors cause both scattered and clustered misses.
_SHARP_MISS_RATE, _CHANGED_FRACTION_PER_MISS_RATE = 0.05, 0.25
_MIN_UNCONFIRMED_INLIER_COUNT = 50
_BLOCKS_PER_SIDE, _MIN_OVERLAP_BLOCK_COUNT, _MIN_INLIER_BLOCK_COUNT = 6, 12, 8


def has_support(is_inlier: Bools) -> bool:
    """Return whether enough of the patches in view agree with a pose."""
    inlier_count = np.count_nonzero(is_inlier)
    return bool(inlier_count >= max(MIN_INLIER_COUNT, _MIN_INLIER_FRACTION * len(is_inlier)))


def has_coverage(xy: Floats, is_inlier: Bools) -> bool:
    """Return whether the patches at the (N, 2) `xy`, in image sizes, can identify a place."""
    blocks = np.floor(xy * _BLOCKS_PER_SIDE) @ [1, _BLOCKS_PER_SIDE]
    return bool(
        np.count_nonzero(is_inlier) >= _MIN_UNCONFIRMED_INLIER_COUNT
        and len(np.unique(blocks)) >= _MIN_OVERLAP_BLOCK_COUNT
        and len(np.unique(blocks[is_inlier])) >= _MIN_INLIER_BLOCK_COUNT
    )


def has_changed_region(xy: Floats, is_found: Bools, is_inlier: Bools, is_confirmed: bool) -> bool:
    """Return whether the patches predicted at the (N, 2) `xy`, in image sizes, show a difference.

    With `is_confirmed`, the odometry leaves no room for another place, so parts of the scene may
    be occluded or changed.
    """
    neighbours = KDTree(xy).query(xy, _NEIGHBOUR_COUNT)[1]
    miss_counts = (~is_found)[neighbours].sum(axis=1)
    is_changed = miss_counts >= _NEIGHBOUR_COUNT - 1
    if is_confirmed:
        return bool(is_changed.mean() > _MAX_CHANGED_FRACTION)
    # The fraction of neighbourhoods without a miss gives a rate that clusters hardly affect.
    clean_fraction = is_inlier[neighbours].all(axis=1).mean()
    miss_rate = np.clip(1 - clean_fraction ** (1 / _NEIGHBOUR_COUNT), *_MISS_RATE_RANGE)
    is_changed |= bdtrc(miss_counts - 1, _NEIGHBOUR_COUNT, miss_rate) < _SIGNIFICANCE_LEVEL
    max_changed_fraction = _CHANGED_FRACTION_PER_MISS_RATE * max(miss_rate - _SHARP_MISS_RATE, 0)
    return bool(is_changed.mean() > max_changed_fraction)
