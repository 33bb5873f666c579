"""Tables in the array-of-structures-of-arrays layout, for SIMD kernels.

A table is a float32 array (blocks, columns, 16). Each block holds 16 rows, one in each lane.
"""

from typing import Any

import numpy as np

from corr_ros.core import simd_float
from corr_ros.core.jit import compile_borrowing_kernel, compile_fast_kernel
from corr_ros.core.simd import allocate_aligned_bytes
from corr_ros.core.simd_float import FLOAT_LANE_COUNT
from corr_ros.geometry.arrays import Array, Float32s, Floats

_BLOCKS_PER_PASS = 24  # stay in the first-level cache


@compile_borrowing_kernel
def count_blocks(row_count: int) -> int:
    return (row_count + FLOAT_LANE_COUNT - 1) // FLOAT_LANE_COUNT


@compile_fast_kernel
def allocate_blocks(block_count: int, column_count: int) -> Float32s:
    """Return an uninitialised table."""
    memory = allocate_aligned_bytes(4 * FLOAT_LANE_COUNT * block_count * column_count)
    return memory.view(np.float32).reshape(block_count, column_count, FLOAT_LANE_COUNT)


@compile_borrowing_kernel
def load_column(table: Float32s, block: int, column: int) -> Any:
    return simd_float.load(table, (block * table.shape[1] + column) * FLOAT_LANE_COUNT)


@compile_borrowing_kernel
def store_column(table: Float32s, block: int, column: int, vector: Any) -> None:
    simd_float.store(table, (block * table.shape[1] + column) * FLOAT_LANE_COUNT, vector)


@compile_borrowing_kernel
def compute_gram_matrix(table: Float32s, columns: Array, products: Floats) -> None:
    """Set `products[a, b]` to the dot product of columns a and b, for all a and b in `columns`."""
    last = len(columns) - 1
    for start in range(0, max(len(table), 1), _BLOCKS_PER_PASS):
        for i in range(0, last + 1, 2):  # tiles of 2 x 2 products halve the loads
            a, b = columns[i], columns[min(i + 1, last)]
            for j in range(i, last + 1, 2):
                c, d = columns[j], columns[min(j + 1, last)]
                ac = ad = bc = bd = simd_float.splat(0)
                for block in range(start, min(start + _BLOCKS_PER_PASS, len(table))):
                    p, q = load_column(table, block, a), load_column(table, block, b)
                    r, s = load_column(table, block, c), load_column(table, block, d)
                    ac, ad, bc, bd = ac + p * r, ad + p * s, bc + q * r, bd + q * s
                w = simd_float.sum_lanes(ac) + (products[a, c] if start else 0.0)
                x = simd_float.sum_lanes(ad) + (products[a, d] if start else 0.0)
                y = simd_float.sum_lanes(bc) + (products[b, c] if start else 0.0)
                z = simd_float.sum_lanes(bd) + (products[b, d] if start else 0.0)
                products[a, c] = products[c, a] = w
                products[a, d] = products[d, a] = x
                products[b, c] = products[c, b] = y
                products[b, d] = products[d, b] = z
