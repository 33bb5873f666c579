"""The refiner's pyramid: padded octaves stacked as in `build_stacked_pyramid`."""

import numpy as np
from numba import cuda

from corr_ros.core.jit import compile_kernel
from corr_ros.frontend.cuda.corners import BINOMIAL_WEIGHTS
from corr_ros.frontend.cuda.intrinsics import DeviceArray, load_int
from corr_ros.frontend.cuda.pyramid import build_taps, resize_level
from corr_ros.frontend.cuda.steps import (
    BLOCK_SIZE,
    DeviceBuffer,
    DeviceStep,
    declare_table,
    launch_blocks,
)
from corr_ros.geometry.arrays import Size
from corr_ros.matching.stacked_pyramid import PAD_PX, build_stacked_pyramid

FIRST_ROW, WIDTH, HEIGHT = range(3)  # columns of `DeviceOctaves.layout`, without the padding


@compile_kernel
def _reflect_index(index: int, length: int) -> int:
    return min(abs(index), 2 * (length - 1) - index)


@compile_kernel
def downsample_octave(stack: DeviceArray, stride: int, layout: DeviceArray, level: int) -> None:
    """One block per padded row of `level`: cv2.pyrDown, then a replicated border."""
    width, height = layout[level, WIDTH], layout[level, HEIGHT]
    source_width, source_height = layout[level - 1, WIDTH], layout[level - 1, HEIGHT]
    source_start = layout[level - 1, FIRST_ROW] * stride + PAD_PX
    target_start = (layout[level, FIRST_ROW] - PAD_PX + cuda.blockIdx.x) * stride
    y = min(max(cuda.blockIdx.x - PAD_PX, 0), height - 1)
    for padded_x in range(cuda.threadIdx.x, width + 2 * PAD_PX, BLOCK_SIZE):
        x, total = min(max(padded_x - PAD_PX, 0), width - 1), 128
        for row in range(5):
            row_start = source_start + _reflect_index(2 * y + row - 2, source_height) * stride
            for column in range(5):
                index = row_start + _reflect_index(2 * x + column - 2, source_width)
                total += BINOMIAL_WEIGHTS[row] * BINOMIAL_WEIGHTS[column] * load_int(stack, index)
        stack[target_start + padded_x] = total >> 8


class DeviceOctaves:
    def __init__(self, size: Size) -> None:
        empty_stack, self._layout = build_stacked_pyramid(np.zeros(size[::-1], np.uint8))
        self.size, self.size_bytes, self.stride = size, empty_stack.size, empty_stack.shape[1]
        self.layout = declare_table(self._layout, np.int32)

    def plan_steps(self, image: DeviceBuffer, stack: DeviceBuffer) -> list[DeviceStep]:
        (width, height), row_counts = self.size, (self._layout[:, HEIGHT] + 2 * PAD_PX).tolist()
        columns = build_taps(width, width, 0, 1, PAD_PX, "edge")
        rows = build_taps(height, height, 0, width, PAD_PX, "edge")
        return [
            launch_blocks(resize_level, row_counts[0], image, columns, rows, stack, 0, self.stride),
            *(
                launch_blocks(downsample_octave, row_count, stack, self.stride, self.layout, level)
                for level, row_count in enumerate(row_counts[1:], 1)
            ),
        ]
