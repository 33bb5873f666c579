"""Relief, which resembles a camera tilt: no error may exceed 1.5 times its 95% radius."""

from dataclasses import replace

import numpy as np
from map_scenes import build_config, create_textured_ground, make_camera_pose, render_frame

from corr_ros import Camera, Frame, Localiser
from corr_ros.benchmarks.rendered_flights import open_localiser
from corr_ros.core.measurements import AuxiliaryMeasurements
from corr_ros.io.formats.fixes import FixRow
from corr_ros.io.ground_truth.gnss import read_gnss_table
from corr_ros.io.images.conversion import read_image
from corr_ros.simulation.flight import create_hills

FLAT_GROUND = create_textured_ground()
HILLY_GROUND = replace(
    FLAT_GROUND, elevations_m=4 * create_hills(np.random.default_rng(0), (640, 480), 400)
)
POSES = [make_camera_pose(x, y, 70, 40 * x, 5) for x in (-80, -20, 90) for y in (-45, 45)]


def compute_error_m(location, pose):
    return np.hypot(*(location.position.map_from_camera - pose)[:2, 3])


def locate_photos(ground, has_attitude=False):
    """Return the errors and the stated radii of the fixes."""
    with open_localiser(FLAT_GROUND, build_config(fix_interval_s=0, relief_m=0)) as localiser:
        locations = [
            localiser.step(
                render_frame(ground, pose),
                AuxiliaryMeasurements(-pose[2, :3] if has_attitude else None),
            )
            for pose in POSES
        ]
    pairs = [pair for pair in zip(locations, POSES, strict=True) if pair[0]]
    assert len(pairs) >= 5
    return np.array(
        [(compute_error_m(location, pose), location.position.radius_m) for location, pose in pairs]
    ).T


def test_relief_increases_radius_and_attitude_reduces_it():
    errors_m, radii_m = locate_photos(HILLY_GROUND)
    flat_radii_m = locate_photos(FLAT_GROUND)[1]
    assert (errors_m < 1.5 * radii_m).all() and np.median(errors_m) > flat_radii_m.max()
    attitude_errors_m, attitude_radii_m = locate_photos(HILLY_GROUND, has_attitude=True)
    assert (attitude_errors_m < attitude_radii_m).all()
    assert attitude_radii_m.max() < 0.5 * np.median(radii_m)


def test_flight_over_hills_is_tracked_continuously():
    poses = [make_camera_pose(-90 + 5 * i, 5, 70, 3 * i) for i in range(24)]
    with open_localiser(FLAT_GROUND, build_config()) as localiser:
        locations = [
            localiser.step(render_frame(HILLY_GROUND, p, 1 + i / 5)) for i, p in enumerate(poses)
        ]
    assert all(locations) and locations[-1].resets == 0
    for location, pose in zip(locations, poses, strict=True):
        assert compute_error_m(location, pose) < 1.5 * location.position.radius_m
        vertical_error_m = (location.position.map_from_camera - pose)[2, 3]
        assert vertical_error_m**2 < 3**2 * location.position.covariance[2, 2]


def test_real_mountains(data, tmp_path):
    site = data / "drone/baviaanskloof"
    ground_truth = read_gnss_table(site / "gps.csv").get_positions_deg([FixRow("0251.jpg")])
    camera = Camera(np.array([[833.33, 0, 319.5], [0, 833.33, 575.5], [0, 0, 1]]))
    with Localiser(
        site / "map.tif", build_config(), index_file=tmp_path / "index.npz"
    ) as localiser:
        position = localiser.step(Frame.of(read_image(site / "images/0251.jpg"), camera)).position
        error_m = localiser.geo_map.to_ground(ground_truth)[0] - position.map_from_camera[:2, 3]
    assert np.hypot(*error_m) < position.radius_m
