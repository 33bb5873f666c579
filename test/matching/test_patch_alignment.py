"""Patch alignment against warps that are known exactly."""

import cv2
import numpy as np
import pytest

from corr_ros.matching.patch_alignment import align_patches
from corr_ros.matching.stacked_pyramid import build_stacked_pyramid


def render_sinusoids(xy):
    rng = np.random.default_rng(0)
    phases = xy @ rng.normal(0, 0.3, (2, 30)) + rng.uniform(0, 7, 30)
    return np.clip(128.5 + 10 * np.sin(phases).sum(axis=-1), 0, 255).astype(np.uint8)


def align_warped_pair(b_from_a, xy_a, initial_xy_b):
    pixels = np.indices((200, 160)).T.astype(float)
    a, b = render_sinusoids(pixels @ b_from_a[:, :2].T + b_from_a[:, 2]), render_sinusoids(pixels)
    affines = np.tile(np.float32(b_from_a[:, :2]), (len(xy_a), 1, 1))
    points = np.float32(xy_a), np.float32(initial_xy_b)
    levels = np.zeros(len(xy_a), np.int32)
    return align_patches(
        build_stacked_pyramid(a), build_stacked_pyramid(b), *points, affines, levels, 0.7
    )


# The first three are sampled by rows, the others pixel by pixel.
@pytest.mark.parametrize(
    "rotation_deg, scale_factor", [(0, 1), (3, 1.02), (-2, 0.96), (6, 1), (40, 1.2), (180, 0.8)]
)
def test_positions_are_accurate_to_a_twentieth_of_a_pixel(rotation_deg, scale_factor):
    rng, b_from_a = (
        np.random.default_rng(1),
        cv2.getRotationMatrix2D((100.3, 80.6), rotation_deg, scale_factor),
    )
    xy_a = rng.uniform([60, 40], [140, 120], (200, 2))
    ground_truth = xy_a @ b_from_a[:, :2].T + b_from_a[:, 2]
    alignments = align_warped_pair(
        b_from_a, xy_a, ground_truth + rng.uniform(-1, 1, ground_truth.shape)
    )
    assert np.isfinite(alignments[:, 2]).mean() > 0.97
    assert np.median(np.hypot(*(alignments[:, :2] - ground_truth).T)) < 0.05


def test_points_far_outside_either_image_fail():
    inside, outside = np.full((4, 2), 70.0), np.array([[-40, 5], [5, -40], [1e6, 5], [5, 190]])
    for xy_a, xy_b in ((inside, outside), (outside, inside)):
        assert np.isinf(align_warped_pair(np.eye(2, 3), xy_a, xy_b)[:, 2]).all()
