import cv2
import numpy as np
import pytest

from corr_ros.matching.stacked_pyramid import PAD_PX, build_stacked_pyramid


@pytest.mark.parametrize("shape", [(1, 1), (2, 3), (7, 5), (33, 64), (240, 321)])
def test_levels_equal_those_of_opencv(shape):
    image = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    stack, layout = build_stacked_pyramid(image)
    for top, width, height in layout:
        padded = stack[top - PAD_PX : top + height + PAD_PX, : width + 2 * PAD_PX]
        assert np.array_equal(padded, np.pad(image, PAD_PX, "edge"))
        image = cv2.pyrDown(image)
