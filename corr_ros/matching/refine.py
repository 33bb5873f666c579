"""Sub-pixel refinement: move each match's point in b to the best alignment of its patch from a."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from corr_ros.core.config import Config, declare_setting
from corr_ros.core.images import get_image_size
from corr_ros.core.threads import map_in_parallel, split_range
from corr_ros.core.types import Features, Matches
from corr_ros.geometry.arrays import Array
from corr_ros.geometry.warps import rescale_points
from corr_ros.matching.local_affine import fit_local_affines
from corr_ros.matching.patch_alignment import align_patches
from corr_ros.matching.stacked_pyramid import LEVEL_COUNT, build_stacked_pyramid

PATCH_PER_LEVEL_PX = 62.0  # features of this size are localised to about two pixels


class RefinerConfig(Config):
    enabled: bool = declare_setting(
        True, "Refine matches to a fraction of a pixel, from the images."
    )
    min_correlation: float = declare_setting(
        0.7, "Minimum correlation of the aligned patches.", 0.01, 1.0
    )


@dataclass(frozen=True)
class SubpixelRefiner:
    """Refine matches, and drop those whose patches differ.

    Without images, matches are unchanged.
    """

    config: RefinerConfig

    def __call__(self, matches: Matches, a: Features, b: Features) -> Matches:
        if not self.config.enabled or len(matches) == 0 or a.image is None or b.image is None:
            return matches
        size_a, size_b = get_image_size(a.image), get_image_size(b.image)
        xy_a = rescale_points(matches.xy_a, a.view.size, size_a)
        xy_b = rescale_points(matches.xy_b, b.view.size, size_b)
        patch_a_px = get_patch_sizes_px(a, matches.index_a) * np.float32(size_a[0] / a.view.size[0])
        patch_b_px = get_patch_sizes_px(b, matches.index_b) * np.float32(size_b[0] / b.view.size[0])
        rotations_rad = b.angles_rad.take(matches.index_b) - a.angles_rad.take(matches.index_a)
        levels = (
            np.log2(2 * patch_b_px / PATCH_PER_LEVEL_PX).clip(0, LEVEL_COUNT - 1).astype(np.int32)
        )
        jobs: list[Callable[[], Any]] = [
            partial(fit_local_affines, xy_a, xy_b, patch_b_px / patch_a_px, rotations_rad, size_a),
            *(partial(build_stacked_pyramid, image) for image in (a.image, b.image)),
        ]
        affines, pyramid_a, pyramid_b = map_in_parallel(lambda job: job(), jobs)

        def align_batch(batch: slice) -> Array:
            initial_estimates = xy_a[batch], xy_b[batch], affines[batch], levels[batch]
            return align_patches(
                pyramid_a, pyramid_b, *initial_estimates, self.config.min_correlation
            )

        alignments = np.concatenate(map_in_parallel(align_batch, split_range(len(matches), 512)))
        refined = rescale_points(np.ascontiguousarray(alignments[:, :2]), size_b, b.view.size)
        return replace(matches, xy_b=refined).select(np.isfinite(alignments[:, 2]))


def get_patch_sizes_px(features: Features, index: Array) -> Array:
    return np.maximum(features.sizes_px.take(index), np.float32(1))  # other detectors may send 0
