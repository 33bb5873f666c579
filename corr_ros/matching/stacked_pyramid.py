"""A Gaussian pyramid whose padded octaves are stacked vertically in one array."""

import numpy as np

from corr_ros.core.jit import compile_borrowing_kernel, compile_kernel
from corr_ros.geometry.arrays import Array, Bytes

StackedPyramid = tuple[Bytes, Array]  # the stack, and each level's (first row, width, height)

LEVEL_COUNT = 4
PAD_PX = 16


def build_stacked_pyramid(image: Bytes) -> StackedPyramid:
    """Return the pyramid of `image`. Pixel i of a level is centred on pixel 2 i of the previous."""
    (height, width), levels, row = image.shape, [], 0
    for _ in range(LEVEL_COUNT):
        levels.append((row + PAD_PX, width, height))
        row, width, height = row + height + 2 * PAD_PX, (width + 1) // 2, (height + 1) // 2
    pyramid = np.zeros((row + 2, image.shape[1] + 2 * PAD_PX), np.uint8), np.array(levels)
    get_level_image(pyramid, 0)[:] = image
    _fill_levels(*pyramid)
    return pyramid


def get_level_image(pyramid: StackedPyramid, level: int) -> Bytes:
    """Return octave `level` of `pyramid`, without its padding."""
    stack, layout = pyramid
    top, width, height = layout[level]
    return stack[top : top + height, PAD_PX : PAD_PX + width]


@compile_borrowing_kernel
def _reflect_index(index: int, count: int) -> int:
    index = abs(index)
    return index if index < count else max(2 * count - 2 - index, 0)


@compile_kernel
def _fill_levels(stack: Bytes, layout: Array) -> None:
    """Compute each level as `cv2.pyrDown` does, whose threads would busy-wait; pad every level."""
    sums = np.empty(stack.shape[1], np.uint16)
    for level in range(LEVEL_COUNT):
        top, width, height = layout[level, 0], layout[level, 1], layout[level, 2]
        for y in range(height):
            row = stack[top + y]
            if level:
                _downsample_row(stack, layout[level - 1], 2 * y, sums, row[PAD_PX : PAD_PX + width])
            for x in range(PAD_PX):
                row[x], row[PAD_PX + width + x] = row[PAD_PX], row[PAD_PX + width - 1]
        for y in range(PAD_PX):
            for source_y, target_y in ((top, top - 1 - y), (top + height - 1, top + height + y)):
                source, target = stack[source_y], stack[target_y]
                for x in range(width + 2 * PAD_PX):
                    target[x] = source[x]


@compile_borrowing_kernel
def _downsample_row(stack: Bytes, level: Array, y: int, sums: Array, output: Bytes) -> None:
    """Fill `output` with every second pixel of row `y` of `level`, after a binomial filter."""
    top, width, height = level[0], level[1], level[2]
    a, b, c, d, e = (
        stack[top + _reflect_index(y - 2, height), PAD_PX:],
        stack[top + _reflect_index(y - 1, height), PAD_PX:],
        stack[top + y, PAD_PX:],
        stack[top + _reflect_index(y + 1, height), PAD_PX:],
        stack[top + _reflect_index(y + 2, height), PAD_PX:],
    )
    for x in range(width):
        sums[x + 2] = a[x] + e[x] + 4 * (b[x] + d[x]) + 6 * c[x]
    for x in (-2, -1, width, width + 1):
        sums[x + 2] = sums[_reflect_index(x, width) + 2]
    for x in range(len(output)):
        outer, inner = sums[2 * x] + sums[2 * x + 4], sums[2 * x + 1] + sums[2 * x + 3]
        output[x] = np.uint16(outer + 4 * inner + 6 * sums[2 * x + 2] + 128) >> 8
