"""A stream of frames: tracking between fixes, outages, gating and recovery."""

from concurrent.futures import wait
from threading import Event

import cv2
import numpy as np
import pytest
from map_scenes import (
    CAMERA,
    PIXEL_M,
    build_config,
    convert_to_degrees,
    create_textured_ground,
    make_camera_pose,
    render_frame,
)

from corr_ros.benchmarks.rendered_flights import SimulatedFlight, open_localiser
from corr_ros.core.types import Frame
from corr_ros.localisation import homography_tracker
from corr_ros.localisation.homography_tracker import HomographyTracker
from corr_ros.localisation.pose_filter import FrameMotion
from corr_ros.simulation.flight import SimulatedGround, render_countryside

GROUND = create_textured_ground()


def make_eastward_poses(count, step_m=4.0, first_m=-100.0):
    return [
        make_camera_pose(first_m + step_m * i, 5, 70, 3 * i, 8 * np.sin(i / 3))
        for i in range(count)
    ]


def localise_poses(localiser, poses, ground=GROUND, first_s=1.0):
    return [localiser.step(render_frame(ground, p, first_s + i / 5)) for i, p in enumerate(poses)]


def compute_error_m(location, pose):
    return np.hypot(*(location.position.map_from_camera - pose)[:2, 3])


@pytest.mark.parametrize("refiner", ["structure", "ihn"])
def test_flight_is_localised_on_map_with_changed_appearance(refiner):
    if refiner == "ihn":
        pytest.importorskip("torch")
    mapped, flown, _ = render_countryside(np.random.default_rng(1))
    simulated_flight = SimulatedFlight.from_images(mapped, flown, 0, 40, 2.0, 0.25)
    config = simulated_flight.add_start_prior(build_config(refiner=refiner, fix_interval_s=2.0))
    with open_localiser(simulated_flight.mapped, config) as localiser:
        flight = simulated_flight.run_localiser(localiser)
    summary = flight.compute_summary(15 * 1.5)
    assert summary["fix_rate"] >= 0.8
    assert summary["median_error_m"] < 3 * 1.5
    assert np.nanmax(flight.errors_m) < 15 * 1.5
    assert summary["inside_95"] >= 0.9
    assert ("ihn" in {row.method for row in flight.rows}) == (refiner == "ihn")


def test_track_crosses_no_data_area_with_growing_uncertainty():
    map_with_gap = GROUND.image.copy()
    map_with_gap[:, 170:470] = 255
    poses = make_eastward_poses(52)
    with open_localiser(
        SimulatedGround(map_with_gap, PIXEL_M), build_config(relief_m=0)
    ) as localiser:
        locations = localise_poses(localiser, poses)
    assert all(
        compute_error_m(location, pose) < location.position.radius_m
        for location, pose in zip(locations, poses, strict=True)
    )
    assert {location.status for location in locations[18:32]} == {"tracked"}
    assert "left the map" in locations[30].reason
    assert (
        locations[18].position.radius_m
        < locations[31].position.radius_m
        > locations[-1].position.radius_m
    )
    assert any(location.status == "fix" for location in locations[-4:])


def test_hovering_adds_no_drift():
    with open_localiser(GROUND, build_config(fix_interval_s=100)) as localiser:
        locations = localise_poses(localiser, [make_camera_pose(0, 0)] * 20)
    assert [location.status for location in locations] == ["fix"] + ["tracked"] * 19
    assert compute_error_m(locations[-1], locations[0].position.map_from_camera) < 0.1


@pytest.mark.parametrize("is_abrupt", [True, False])
def test_repeated_image_has_no_position_unless_the_view_has_converged(is_abrupt):
    frames = [render_frame(GROUND, pose, 1 + i) for i, pose in enumerate(make_eastward_poses(6))]
    images = [frame.image for frame in frames] + [frames[-1].image.copy()] * 3
    images[-1][:8] ^= not is_abrupt
    with open_localiser(GROUND, build_config(fix_interval_s=100)) as localiser:
        locations = [
            localiser.step(Frame.of(image, frames[0].view.camera, 10**9 + index * 150_000_000))
            for index, image in enumerate(images)
        ]
    assert [bool(location) for location in locations] == [True] * 7 + [not is_abrupt] * 2
    assert ("repeats one image" in locations[-1].reason) == is_abrupt


def test_blank_images_have_no_position_and_tracking_recovers():
    poses, water = make_eastward_poses(12), SimulatedGround(np.full_like(GROUND.image, 60), PIXEL_M)
    with open_localiser(GROUND, build_config()) as localiser:
        assert all(localise_poses(localiser, poses[:3]))
        assert not any(localise_poses(localiser, poses[3:6], water, 1.6))
        last = localise_poses(localiser, poses[6:], first_s=2.2)[-1]
    assert compute_error_m(last, poses[-1]) < 0.5


def test_track_started_at_duplicate_area_is_replaced():
    """The start is wrong, and the map there duplicates the area that the camera observes."""
    ground = create_textured_ground(2, (1200, 480))
    mapped = ground.image.copy()
    mapped[:, :260] = ground.image[:, 500:760]
    start = "{},{}".format(*convert_to_degrees(-245, 5))
    poses = make_eastward_poses(44, 5.0, 5.0)
    config = build_config(start=start, start_radius_m=20, fix_interval_s=0.2)
    with open_localiser(SimulatedGround(mapped, PIXEL_M), config) as localiser:
        locations = localise_poses(localiser, poses, ground)
    assert compute_error_m(locations[0], poses[0]) == pytest.approx(250, abs=1)
    assert any("contradicts" in location.reason and not location for location in locations)
    assert compute_error_m(locations[-1], poses[-1]) < 0.5
    assert locations[-1].resets == 1


def test_fix_far_from_start_requires_confirmation():
    start, poses = "{},{}".format(*convert_to_degrees(150, 100)), make_eastward_poses(8, 1.0)
    config = build_config(start=start, start_radius_m=5, fix_interval_s=0.2, max_speed_m_s=5)
    with open_localiser(GROUND, config) as localiser:
        locations = localise_poses(localiser, poses)
    assert [bool(location) for location in locations] == [False] * 5 + [True] * 3
    assert compute_error_m(locations[-1], poses[-1]) < 0.5


def test_repeated_stamp_is_dropped_and_clock_reset_restarts():
    with open_localiser(GROUND, build_config()) as localiser:
        assert localiser.step(render_frame(GROUND, make_camera_pose(-80, 0), 10.0))
        assert localiser.step(render_frame(GROUND, make_camera_pose(-80, 0), 10.0)) is None
        assert (
            compute_error_m(
                localiser.step(render_frame(GROUND, make_camera_pose(80, 0), 1.0)),
                make_camera_pose(80, 0),
            )
            < 0.5
        )


@pytest.mark.parametrize("has_high_drift", [False, True])
def test_live_positions_do_not_wait_for_the_map(monkeypatch, has_high_drift):
    if has_high_drift:
        monkeypatch.setattr(homography_tracker, "_DRIFT_FRACTION", 0.1)
    poses, search_allowed = make_eastward_poses(16), Event()
    with open_localiser(GROUND, build_config(), is_live=True) as localiser:
        match_near_prior = localiser.matcher.match_near_prior
        monkeypatch.setattr(
            localiser.matcher,
            "match_near_prior",
            lambda *arguments: search_allowed.wait() and match_near_prior(*arguments),
        )
        try:
            localise_poses(localiser, poses[:1])
            wait([localiser._attempt.future] if localiser._attempt else [])
            locations = localise_poses(localiser, poses[1:15], first_s=1.2)
        finally:
            search_allowed.set()
        wait([localiser._attempt.future])
        (last,) = localise_poses(localiser, poses[15:], first_s=4.0)
    assert {location.status for location in locations[1:]} == {"tracked"}
    assert max(map(compute_error_m, locations, poses[1:])) < 1
    if not has_high_drift:  # the fix of a much earlier frame is propagated to this one
        assert (last.status, last.earlier_fix) == ("fix", None)
    else:
        fix = last.earlier_fix
        assert (last.status, fix.status) == ("tracked", "fix")
        assert compute_error_m(fix, poses[round(5 * (fix.view.stamp_ns / 1e9 - 1))]) < 0.2
    assert compute_error_m(last, poses[15]) < 1


def wait_for_search(localiser):
    wait([localiser._attempt.future] if localiser._attempt else [])


@pytest.mark.parametrize("should_poll", [True, False])
def test_live_photos_without_overlap_each_get_a_fix_with_their_own_stamp(should_poll):
    poses = [make_camera_pose(x, y) for x, y in ((-100, -50), (100, 60), (-100, 60), (100, -50))]
    frames = [render_frame(GROUND, pose, 10.0 * (i + 1)) for i, pose in enumerate(poses)]
    locations = []
    with open_localiser(GROUND, build_config(), is_live=True) as localiser:
        for frame in frames:
            location = localiser.step(frame)
            wait_for_search(localiser)
            locations += [location.earlier_fix, location, should_poll and localiser.poll_attempt()]
        locations.append(localiser.poll_attempt())
    fixes = list(filter(None, locations))
    assert [fix.view.stamp_ns for fix in fixes] == [frame.view.stamp_ns for frame in frames]
    assert max(map(compute_error_m, fixes, poses)) < 0.5 and fixes[-1].resets == 0


def test_wide_baseline_motion_between_duplicate_objects_is_rejected():
    flown, duplicate_object = (
        GROUND.image.copy(),
        cv2.equalizeHist(create_textured_ground(5).image[:90, :90]),
    )
    flown[195:285, 205:295] = flown[195:285, 345:435] = duplicate_object
    a, b = (
        render_frame(SimulatedGround(flown, PIXEL_M), make_camera_pose(x, 0)).image
        for x in (-52, 52)
    )
    shift_px = -34 / 70 * CAMERA.k[0, 0]  # the objects are 70 m apart, and the views 104 m
    b_from_a = np.array([[1, 0, shift_px], [0, 1, 0], [0, 0, 1]])
    assert HomographyTracker(a, lambda *_: b_from_a).track_image(b) is None
    assert HomographyTracker(a, lambda *_: b_from_a).track_image(
        render_frame(SimulatedGround(flown, PIXEL_M), make_camera_pose(-18, 0)).image
    )


def test_wide_baseline_motion_yields_no_position_until_verified(monkeypatch):
    """The tracker reports 10 m where the camera has moved 80 m, as on repetitive ground."""
    motion = FrameMotion(
        np.array([[1, 0, -49.0], [0, 1, 0], [0, 0, 1]]), np.eye(8), is_wide_baseline=True
    )
    with open_localiser(GROUND, build_config(), is_live=True) as localiser:
        localiser.step(render_frame(GROUND, make_camera_pose(-40, 0), 1.0))
        wait_for_search(localiser)
        assert localiser.step(render_frame(GROUND, make_camera_pose(-40, 0), 1.1)).resets == 0
        monkeypatch.setattr(localiser._tracker, "track_image", lambda *_: motion)
        location = localiser.step(render_frame(GROUND, make_camera_pose(40, 0), 5.0))
        wait_for_search(localiser)
        fix = localiser.poll_attempt()
    assert not location and "yet to confirm" in location.reason
    assert compute_error_m(fix, make_camera_pose(40, 0)) < 0.5 and fix.resets == 1


def test_fix_is_reported_when_every_motion_is_wide_baseline(monkeypatch):
    motion = FrameMotion(np.eye(3), np.eye(8), is_wide_baseline=True)
    with open_localiser(GROUND, build_config(), is_live=True) as localiser:
        first = localiser.step(render_frame(GROUND, make_camera_pose(0, 0), 1.0))
        wait_for_search(localiser)
        monkeypatch.setattr(localiser._tracker, "track_image", lambda *_: motion)
        fix = first or localiser.step(render_frame(GROUND, make_camera_pose(0, 0), 1.1)).earlier_fix
    assert fix.view.stamp_ns == 10**9 and compute_error_m(fix, make_camera_pose(0, 0)) < 0.5
