"""Views of other sites, none of which may get a map fix. The suite takes about 8 minutes."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np
from numpy.random import Generator

from corr_ros.benchmarks import locate_datasets as sets
from corr_ros.benchmarks.rendered_flights import CAMERA, PIXEL_M, SimulatedFlight, open_localiser
from corr_ros.benchmarks.table import Cell, Table
from corr_ros.core.measurements import AuxiliaryMeasurements
from corr_ros.geometry.arrays import Bytes
from corr_ros.localisation.pose_filter import PoseWithCovariance
from corr_ros.localisation.search_strategy import UNBOUNDED_REGION
from corr_ros.localisation.verification import LocalisationQuery
from corr_ros.pipelines.config import PipelineConfig
from corr_ros.simulation.flight import SimulatedGround

_VIEW_COUNT = 1000
_ANYWHERE, _TRACKED = "no prior", "a track that expects the map"
_CATEGORIES = ("fields of other maps", "the same ground, mirrored", "other farmland", "blank water")
_CATEGORY_SEQUENCE = (0, 1, 0, 2, 0, 1, 3, 0, 2, 0, 1)  # indices into _CATEGORIES
_PRIOR_COVARIANCE = np.diag([3.0, 3.0, 3.0, 0.01, 0.01, 0.01]) ** 2


def run(data: Path, config: PipelineConfig) -> Iterator[Table]:
    farmland = sets.load_farmland(data)
    yield count_false_fixes(sets.load_years_apart_pairs(data), farmland, config, _VIEW_COUNT)


def count_false_fixes(
    sites: Sequence[tuple[Bytes, Bytes]],
    farmland: Sequence[Bytes],
    config: PipelineConfig,
    count: int,
) -> Table:
    """Search for each of `count` views on the entire map, and again near a confident prior."""
    rng, view_counts, fix_counts = (
        np.random.default_rng(0),
        Counter[str](),
        Counter[tuple[str, str]](),
    )
    for i, (mapped, flown) in enumerate(sites):
        others = [pair[1] for pair in sites if not sets.is_same_site(mapped, pair[0])]
        with open_localiser(SimulatedGround(mapped, PIXEL_M), config) as localiser:
            for n in range(len(range(i, count, len(sites)))):
                category = _CATEGORY_SEQUENCE[n % len(_CATEGORY_SEQUENCE)]
                ground = flown[::-1].copy() if category == 1 else others[rng.integers(len(others))]
                seed, height_px = int(rng.integers(2**31)), rng.uniform(110, 260)
                simulated_flight = SimulatedFlight.from_images(
                    mapped, ground, seed, 1, 1.0, 0.0, height_px
                )
                query = LocalisationQuery(
                    _render_view(category, simulated_flight, farmland, rng),
                    CAMERA,
                    AuxiliaryMeasurements(),
                )
                name, prior = (
                    _CATEGORIES[category],
                    PoseWithCovariance(simulated_flight.poses[0], _PRIOR_COVARIANCE),
                )
                fix_counts[name, _ANYWHERE] += bool(
                    localiser.matcher.search_region(query, UNBOUNDED_REGION, is_wide=True)
                )
                fix_counts[name, _TRACKED] += bool(localiser.matcher.match_near_prior(query, prior))
                view_counts[name] += 1
    rows: list[list[Cell]] = [
        [
            category,
            view_counts[category],
            fix_counts[category, _ANYWHERE],
            fix_counts[category, _TRACKED],
        ]
        for category in _CATEGORIES
    ]
    title = f"Fixes given to {view_counts.total()} views from elsewhere: {fix_counts.total()}"
    return Table(title, ["Category", "Views", f"With {_ANYWHERE}", f"With {_TRACKED}"], rows)


def _render_view(
    category: int, simulated_flight: SimulatedFlight, farmland: Sequence[Bytes], rng: Generator
) -> Bytes:
    if category < 2:
        return next(simulated_flight.render_frames()).image
    if category == 2:
        return np.asarray(
            cv2.resize(farmland[int(rng.integers(len(farmland)))], CAMERA.size), np.uint8
        )
    ripples = cv2.resize(rng.normal(0, rng.uniform(0, 6), rng.integers(10, 200, 2)), CAMERA.size)
    return np.asarray(np.clip(70 + ripples + rng.normal(0, 2, ripples.shape), 0, 255), np.uint8)
