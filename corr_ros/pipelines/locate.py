"""`corr_ros.Localiser`: positions from a GeoTIFF and the frames of a downward camera."""

import hashlib
import os
import zipfile
from contextlib import suppress
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from corr_ros.alignment.direct import align_images
from corr_ros.alignment.ihn.inference import EncodedImage, run_inference, to_image_homography
from corr_ros.alignment.structural import StructureAligner
from corr_ros.core.config import update_config
from corr_ros.core.device import resolve_device
from corr_ros.core.estimates import Location as Location
from corr_ros.core.measurements import AuxiliaryMeasurements as AuxiliaryMeasurements
from corr_ros.core.types import Frame
from corr_ros.errors import MissingDependencyError, SettingError
from corr_ros.features.orb import OrbConfig, OrbDetector
from corr_ros.geometry.arrays import Bytes, Floats
from corr_ros.inertial.preintegration import preintegrate
from corr_ros.io.files import replace_atomically
from corr_ros.localisation import map_index
from corr_ros.localisation.config import parse_coordinates
from corr_ros.localisation.geo_map import GeoMap
from corr_ros.localisation.heading_correlation import warm_up_heading_correlation
from corr_ros.localisation.map_index import MapIndex
from corr_ros.localisation.map_localiser import MapLocaliser
from corr_ros.localisation.map_matcher import MapMatcher
from corr_ros.localisation.search_strategy import compute_start_region
from corr_ros.localisation.terrain.elevation_grid import warm_up_elevation_grid
from corr_ros.pipelines import build
from corr_ros.pipelines.config import PipelineConfig
from corr_ros.pipelines.device_selection import select_device
from corr_ros.pipelines.warm_up import create_sample_frames

if TYPE_CHECKING:
    from corr_ros.models.ihn.runner import IhnRunner

INDEX_FILE_NAME = "map_index.npz"
_MAX_PAIR_FEATURE_COUNT = 3000


class Localiser(MapLocaliser):
    """Localises frames on the georeferenced raster `map`: `step(frame)` returns a `Location`.

    With `is_live`, fixes are computed on another thread and applied by a later step. Otherwise
    `step` waits for them, and a run is repeatable. `index_file` overrides the path of the cached
    map index.
    """

    def __init__(
        self,
        map: Path | str = "",
        config: PipelineConfig | None = None,
        *,
        is_live: bool = False,
        index_file: Path | None = None,
    ) -> None:
        config = config or PipelineConfig()
        geo_map = open_map(map, config)
        index = load_or_build_index(
            geo_map, index_file or get_index_path(geo_map, config.localiser.cache)
        )
        refiner = config.localiser.refiner
        if refiner == "ihn" and find_spec("torch") is None:
            raise MissingDependencyError(
                "localiser.refiner=ihn needs torch, which is not installed"
            )
        align = _IhnAligner(config) if refiner != "structure" and find_spec("torch") else None
        if align is not None and is_live:
            align(*np.zeros((2, 128, 128), np.uint8))
        heights_m = config.localiser.min_height_m, config.localiser.max_height_m
        matcher = MapMatcher(geo_map, index, heights_m, _KeypointAligner(config), align)
        super().__init__(
            config.localiser, matcher, _KeypointAligner(config), is_live, config.navigation
        )

    def __enter__(self) -> "Localiser":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def open_map(map: Path | str, config: PipelineConfig) -> GeoMap:
    """Open `map`, or `config.localiser.map` if it is empty.

    Raise InputError or OSError if the map is unusable or the start position is outside it.
    """
    if not (path := map or config.localiser.map):
        raise SettingError(
            "no map is set; set localiser.map to a georeferenced raster", "localiser.map"
        )
    geo_map = GeoMap(path, parse_coordinates(config.localiser.origin, 2), config.localiser.dem)
    compute_start_region(config.localiser, geo_map)
    return geo_map


def warm_up_localiser(config: PipelineConfig) -> None:
    """Compile or load every kernel, so that the first fix is not delayed."""
    a, b = (frame.image for frame in create_sample_frames())
    _KeypointAligner(config)(a, b)
    OrbDetector(OrbConfig(count=50))(a)
    preintegrate(np.zeros((1, 7)), 0.0, 0.1, np.zeros(6))
    patch = np.asarray(a[:64, :64] / 255, np.float32)
    aligner = StructureAligner(patch, lambda _: patch)
    aligner.refine_homography(aligner.search_homographies(np.eye(3), 16, 10)[0])
    warm_up_heading_correlation()
    if config.localiser.dem:
        warm_up_elevation_grid()
        align_images(a, a, np.eye(3), 1.0, max_iterations=1)  # the kernels of `refine_pose`


def load_or_build_index(geo_map: GeoMap, file: Path) -> MapIndex:
    """Load the index from `file` if it matches `geo_map`; otherwise build it and try to
    store it.
    """
    key = _hash_map(geo_map)
    read_errors = OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile
    arrays = []
    with suppress(*read_errors), np.load(file) as stored:
        if str(stored["key"]) == key:
            arrays = [stored[name] for name in ("tiles", "points", "descriptors")]
    if arrays:
        return MapIndex(*arrays)
    index = MapIndex.from_map(geo_map)
    with suppress(OSError), replace_atomically(file) as partial:  # the disk may be read-only
        np.savez(
            partial, key=key, tiles=index.tiles, points=index.points, descriptors=index.descriptors
        )
    return index


def _hash_map(geo_map: GeoMap) -> str:
    digest = hashlib.sha256(repr((map_index.INDEX_VERSION, geo_map.frame.origin)).encode())
    for path in geo_map.raster.files:  # with any world file, mask and overviews
        with path.open("rb") as file:
            while block := file.read(1 << 22):
                digest.update(block)
    return digest.hexdigest()


def get_index_path(geo_map: GeoMap, cache: str) -> Path:
    """Return one path per map path, so that a modified map overwrites its stale index."""
    default_directory = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "corr_ros"
    name = hashlib.sha256(os.fsencode(geo_map.path.resolve())).hexdigest()[:16]
    return (Path(cache) if cache else default_directory).expanduser() / f"{name}-{INDEX_FILE_NAME}"


class _KeypointAligner:
    """Estimates the homography of two images with the configured detector, matcher and pruner."""

    def __init__(self, config: PipelineConfig) -> None:
        count = min(config.detector.orb.count, _MAX_PAIR_FEATURE_COUNT)
        config = update_config(config, {"detector.orb.count": count})
        self._detect, self._match = build.build_detector(config), build.build_matcher(config)
        self._config = config

    def __call__(self, a: Bytes, b: Bytes) -> Floats | None:
        matches = self._match(self._detect(Frame.of(a)), self._detect(Frame.of(b)))
        return build.estimate_seed_homography(self._config, matches)


class _IhnAligner:
    """Runs IHN once without verification, because the localiser verifies every fix."""

    def __init__(self, config: PipelineConfig) -> None:
        self._config = config

    @cached_property
    def _runner(self) -> "IhnRunner":
        from corr_ros.models.ihn.factory import load_ihn
        from corr_ros.models.ihn.runner import IhnRunner

        model = load_ihn(self._config.estimator.homography.ihn.weights or "ihn")
        ihn_config = update_config(self._config, {"estimator.homography.method": "ihn"})
        return IhnRunner(model, resolve_device(select_device(ihn_config, "ihn")))

    def __call__(self, image_a: Bytes, image_b: Bytes) -> Floats | None:
        from corr_ros.models.single_thread import use_single_thread

        a, b = EncodedImage(image_a, self._runner), EncodedImage(image_b, self._runner)
        with use_single_thread():  # the tracker needs the other core
            result = run_inference(a, b)
        return None if result is None else to_image_homography(a, b, result.b_from_a)
