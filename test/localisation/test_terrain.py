"""Fixes and tracking over steep relief, with an elevation model."""

import json
from dataclasses import replace

import numpy as np
import pytest
from map_scenes import CAMERA, build_config, create_textured_ground, make_camera_pose, render_frame

from corr_ros.benchmarks.rendered_flights import open_localiser
from corr_ros.benchmarks.suites.locate_terrain import SITE
from corr_ros.cli.main import main
from corr_ros.core.measurements import AuxiliaryMeasurements
from corr_ros.localisation.overlay import draw_photo_over_map
from corr_ros.localisation.pinhole import Undistorter
from corr_ros.simulation.flight import create_hills

HILLS_M = 6 * create_hills(np.random.default_rng(0), (640, 480), 400)
HILLS_M += np.linspace(-24, 24, 640, dtype=np.float32)  # a plane, which resembles a tilt
GROUND = replace(create_textured_ground(), elevations_m=HILLS_M - HILLS_M[239:241, 319:321].mean())
POSES = [make_camera_pose(x, y, 85, 40 * x, 8) for x, y in ((-70, -40), (0, 45), (80, -30))]


@pytest.fixture(scope="module")
def localiser():
    config = build_config(fix_interval_s=0, height_datum="ellipsoid")
    with open_localiser(GROUND, config) as localiser:
        yield localiser


def compute_error_m(location, pose):
    return np.linalg.norm((location.position.map_from_camera - pose)[:3, 3])


@pytest.mark.parametrize("pose", POSES)
def test_fix_has_position_height_and_altitude(localiser, pose):
    localiser.reset()
    location = localiser.step(render_frame(GROUND, pose))
    assert compute_error_m(location, pose) < 0.25
    x, y, z = pose[:3, 3]
    ground_z_m = GROUND.elevations_m[round(239.5 - 2 * y), round(319.5 + 2 * x)]
    assert location.position.height_m == pytest.approx(z - ground_z_m, abs=0.5)
    assert location.position.altitude_m == pytest.approx(z, abs=0.25)


def test_inverted_contrast_with_attitude(localiser):
    localiser.reset()
    frame = render_frame(replace(GROUND, image=255 - GROUND.image), POSES[1])
    location = localiser.step(frame, AuxiliaryMeasurements(-POSES[1][2, :3]))
    assert location.method == "structure" and compute_error_m(location, POSES[1]) < 0.5


def test_tracking_without_fixes_follows_relief():
    poses = [make_camera_pose(-80 + 6 * i, 5, 85, 3 * i, 4) for i in range(26)]
    with open_localiser(GROUND, build_config(fix_interval_s=100)) as localiser:
        for i, pose in enumerate(poses):
            location = localiser.step(render_frame(GROUND, pose, 1 + i / 5))
            assert location.status == ("tracked" if i else "fix")
            assert compute_error_m(location, pose) < min(2.0, location.position.radius_m)


def test_holes_in_dem():
    elevations_m = GROUND.elevations_m.copy()
    elevations_m[:, :310] = elevations_m[260:330, 440:520] = np.nan
    mapped = replace(GROUND, elevations_m=elevations_m)
    with open_localiser(mapped, build_config(fix_interval_s=0)) as localiser:
        failure = localiser.step(render_frame(GROUND, make_camera_pose(-90, 0, 60)))
        location = localiser.step(render_frame(GROUND, POSES[2]))
        location.position.map_from_camera[2, 3] += localiser.geo_map.ground.origin_elevation_m
    assert "no elevation" in failure.reason and compute_error_m(location, POSES[2]) < 0.3


def test_overlay_is_seamless_only_at_true_pose(localiser):
    def compute_roughness(pose):
        frame = render_frame(GROUND, POSES[1])
        undistorter = Undistorter(frame.view.camera, CAMERA.size)
        red = draw_photo_over_map(localiser.geo_map, frame.image, undistorter, pose)[200:312, :, 2]
        return np.abs(red[:, [191, 319]].astype(int) - red[:, [192, 320]]).mean()

    displaced = POSES[1].copy()
    displaced[0, 3] += 5
    assert compute_roughness(POSES[1]) < 0.5 * compute_roughness(displaced)


def test_real_mountains_through_the_command(data, tmp_path):
    site = data / SITE
    files = {"map": "map.tif", "dem": "dem.tif", "camera": "camera.yaml", "truth": "gps.csv"}
    options = [f"--{option}={site / name}" for option, name in files.items()]
    options += ["--set", "localiser.refiner=structure", "-q", "-o", str(tmp_path)]
    assert main(["locate", str(site / "images"), *options]) == 0
    fixes, ground_truth = (
        np.genfromtxt(path, delimiter=",", names=True)
        for path in (tmp_path / "fixes.csv", site / "gps.csv")
    )
    assert fixes["sea_level_altitude_m"] == pytest.approx(ground_truth["altitude_m"], abs=3)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["fixes"] == 2 and summary["max_error_m"] < 8
    assert (tmp_path / "report.html").read_text().count("(tinted) over the map") >= 2
