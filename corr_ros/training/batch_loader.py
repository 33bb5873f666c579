"""The batches of consecutive steps, made in this process or prefetched by forked workers."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import cv2
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

MakeBatch = Callable[[int], Sequence[Tensor]]


def iterate_batches(
    make_batch: MakeBatch, first_step: int, worker_count: int
) -> Iterator[Sequence[Tensor]]:
    """Yield `make_batch(step)` for each step from `first_step`, whatever `worker_count` is.

    With workers, `make_batch` must keep no state between calls and must not use a GPU.
    """
    steps = itertools.count(first_step)
    if not worker_count:
        yield from map(make_batch, steps)
        return
    thread_count = cv2.getNumThreads()
    cv2.setNumThreads(0)  # OpenCV's thread pool deadlocks in a forked child
    try:
        yield from DataLoader(
            _StepDataset(make_batch),
            batch_size=None,
            sampler=steps,
            num_workers=worker_count,
            multiprocessing_context="fork",
        )
    finally:
        cv2.setNumThreads(thread_count)


class _StepDataset(Dataset[list[Tensor]]):
    def __init__(self, make_batch: MakeBatch) -> None:
        self._make_batch = make_batch

    def __getitem__(self, step: int) -> list[Tensor]:
        return list(self._make_batch(step))
