"""A real localiser node over a rendered map, with a tilted camera on an offset mount."""

import shutil
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from node_helpers import (
    RESPONSE_TIMEOUT_S,
    assign_next_stamp,
    call_service,
    has_diagnostic,
    publish_until,
    wait_for_message,
)

pytest.importorskip("tf2_msgs")

from geometry_msgs.msg import PoseWithCovarianceStamped
from nav_msgs.msg import OccupancyGrid, Odometry, Path
from sensor_msgs.msg import Image, Imu, NavSatFix
from std_msgs.msg import Float64
from std_srvs.srv import Trigger
from tf2_msgs.msg import TFMessage

from corr_ros.autopilot.state import FRD_FROM_FLU, NED_FROM_ENU
from corr_ros.geometry.geodesy import LocalFrame
from corr_ros.geometry.mounting import parse_mounting
from corr_ros.geometry.poses import (
    convert_rotation_to_quaternion,
    convert_vector_to_rotation,
    invert_pose,
    make_pose,
)
from corr_ros.io.messages.camera_info import get_header_stamp_ns
from corr_ros.io.messages.transform_tree import parse_pose_message
from corr_ros.localisation.pinhole import make_pose_from_heading
from corr_ros.ros.convert import create_header
from corr_ros.ros.pose_messages import create_pose_with_covariance_msg, create_transform_msg
from corr_ros.ros.process import INVALID_SETTINGS_EXIT_STATUS
from corr_ros.ros.tools.node_harness import open_harness
from corr_ros.ros.tools.player import FramePlayer
from corr_ros.ros.topics import STATIC_QOS
from corr_ros.simulation.flight import (
    FRAME_ID,
    SimulatedGround,
    create_drone_camera,
    render_countryside,
    render_flight,
)
from corr_ros.simulation.map_file import ORIGIN_DEG, write_dem, write_map

FIX, NO_FIX = 0, -1
MOUNTING = "1.5 0.5 -0.3 0 1.5708 0.4"
BASE_FROM_CAMERA = parse_mounting(MOUNTING)
MAP_FROM_ODOM = make_pose(convert_vector_to_rotation([0, 0, 0.7]), [25.0, -10.0, 3.0])
POSES = [
    make_pose_from_heading(np.array([4.0 * i, 10, 90]), 2, np.array([0.1, 0, 0.995]))
    for i in range(8)
]
FAST_SETTINGS = {
    "localiser.refiner": "structure",
    "localiser.fix_interval_s": 0.3,
    "queue_size": 50,
}


@cache
def create_ground():
    return SimulatedGround(render_countryside(np.random.default_rng(3), 2, 2)[0], 0.5)


@cache
def render_frames(is_over_water=False):
    terrain = (
        SimulatedGround(create_ground().image * 0 + 60, 0.5) if is_over_water else create_ground()
    )
    return list(render_flight(terrain, create_drone_camera((320, 240)), np.array(POSES), 10.0))


def write_map_settings(directory):
    path = write_map(directory / "map.tif", create_ground())
    return {"localiser.map": str(path), "localiser.cache": str(directory)}


class Drone:
    def __init__(self, harness):
        self.harness = harness
        self.fixes = harness.collect_messages(NavSatFix, "localiser/fix")
        self.map_fixes = harness.collect_messages(NavSatFix, "localiser/map_fix")
        self.poses = harness.collect_messages(PoseWithCovarianceStamped, "localiser/pose")
        self.tf = harness.collect_messages(TFMessage, "/tf")
        self.player = FramePlayer(harness.node, render_frames()[0])

    def publish_frame(self, frame, before_publish=lambda stamp_ns: None, **view):
        frame = assign_next_stamp(frame, **view)
        before_publish(frame.view.stamp_ns)
        self.player.publish(self.player.build_messages(frame), frame.view.stamp_ns)
        return frame.view

    def hover_until(self, is_done, frame=None, before_publish=lambda stamp_ns: None, **view):
        """Clear the received messages, then publish `frame` until `is_done()`."""
        for received in (self.fixes, self.map_fixes, self.poses, self.tf):
            received.clear()
        publish_until(
            self.harness,
            lambda: self.publish_frame(frame or render_frames()[0], before_publish, **view),
            is_done,
            0.1,
        )

    def has_fix_status(self, status):
        return self.fixes and self.fixes[-1].status.status == status


def to_local_m(fix):
    return LocalFrame(*ORIGIN_DEG).to_local([fix.latitude, fix.longitude, 0])[:2]


@pytest.fixture(scope="module")
def drone(tmp_path_factory):
    with open_harness() as harness:
        auxiliary_topics = {"localiser.attitude_topic": "imu", "localiser.height_topic": "height"}
        auxiliary_topics["navigation.gnss_topic"] = "gnss"
        harness.start_node(
            "localiser",
            write_map_settings(tmp_path_factory.mktemp("map")) | FAST_SETTINGS | auxiliary_topics,
        )
        harness.wait_until_ready("localiser")
        yield Drone(harness)
        assert harness.stop_processes() == {"localiser": 0}
        assert "Traceback" not in harness.read_log("localiser")


def test_fix_pose_and_tf_are_published_as_their_inputs_appear(drone):
    harness, map_from_base = drone.harness, POSES[0] @ invert_pose(BASE_FROM_CAMERA)
    drone.hover_until(
        lambda: (
            drone.has_fix_status(FIX)
            and has_diagnostic(harness, "localiser", "base_link", FRAME_ID)
        )
    )
    assert not drone.poses  # a missing mounting must not default to the identity
    fix = drone.fixes[-1]
    assert np.abs(to_local_m(fix) - POSES[0][:2, 3]).max() < 0.5
    assert fix.position_covariance_type == NavSatFix.COVARIANCE_TYPE_KNOWN
    assert np.linalg.eigvalsh(np.reshape(fix.position_covariance, (3, 3))).min() > 0
    assert np.isnan(fix.altitude)  # the height datum is unknown

    static = harness.node.create_publisher(TFMessage, "/tf_static", STATIC_QOS)
    static.publish(
        TFMessage(transforms=[create_transform_msg("base_link", FRAME_ID, BASE_FROM_CAMERA, 0)])
    )
    drone.hover_until(
        lambda: drone.poses and has_diagnostic(harness, "localiser", "map -> odom is withheld")
    )
    pose = drone.poses[-1]
    assert pose.header.frame_id == "map"
    assert np.abs(parse_pose_message(pose.pose.pose) - map_from_base).max() < 0.5
    assert np.linalg.eigvalsh(np.reshape(pose.pose.covariance, (6, 6))).min() > 0

    tf_publisher = harness.node.create_publisher(TFMessage, "/tf", 100)

    def send_odometry(index, stamp_ns):
        odom_from_base = invert_pose(MAP_FROM_ODOM) @ POSES[index] @ invert_pose(BASE_FROM_CAMERA)
        transform = create_transform_msg("odom", "base_link", odom_from_base, stamp_ns)
        tf_publisher.publish(TFMessage(transforms=[transform]))

    def list_map_transforms():
        return [t for message in drone.tf for t in message.transforms if t.child_frame_id == "odom"]

    drone.hover_until(
        list_map_transforms, before_publish=lambda stamp_ns: send_odometry(0, stamp_ns)
    )
    for i, frame in enumerate(
        render_frames()
    ):  # odometry arrives after its image; images are 4 m apart
        view = drone.publish_frame(frame)
        assert (
            np.abs(to_local_m(wait_for_message(harness, drone.fixes, view)) - POSES[i][:2, 3]).max()
            < 1
        )
        send_odometry(i, view.stamp_ns)
    harness.wait_until(
        lambda: get_header_stamp_ns(list_map_transforms()[-1].header) == view.stamp_ns,
        RESPONSE_TIMEOUT_S,
    )
    for transform in list_map_transforms():
        translation, orientation = transform.transform.translation, transform.transform.rotation
        rotation = convert_rotation_to_quaternion(MAP_FROM_ODOM[:3, :3])
        assert transform.header.frame_id == "map"
        assert (
            np.abs([translation.x, translation.y, translation.z] - MAP_FROM_ODOM[:3, 3]).max() < 1
        )
        assert abs(rotation @ [orientation.x, orientation.y, orientation.z, orientation.w]) > 0.9999
    # Otherwise the next test's repeated image would follow this motion as a frozen one.
    assert call_service(harness, Trigger, "localiser/reset").success


def test_odometry_on_tf_continues_the_position_over_water(drone):
    harness, map_from_base = drone.harness, POSES[0] @ invert_pose(BASE_FROM_CAMERA)
    static = harness.node.create_publisher(TFMessage, "/tf_static", STATIC_QOS)
    static.publish(
        TFMessage(transforms=[create_transform_msg("base_link", FRAME_ID, BASE_FROM_CAMERA, 0)])
    )
    tf_publisher = harness.node.create_publisher(TFMessage, "/tf", 100)
    odometry, climb_m = harness.collect_messages(Odometry, "localiser/odometry"), 0.0

    def send_odometry(stamp_ns, step_m=0.0):
        nonlocal climb_m
        climb_m += step_m
        pose = invert_pose(MAP_FROM_ODOM) @ make_pose(np.eye(3), [0, 0, climb_m]) @ map_from_base
        transform = create_transform_msg("odom", "base_link", pose, stamp_ns)
        tf_publisher.publish(TFMessage(transforms=[transform]))

    assert call_service(harness, Trigger, "localiser/reset").success
    drone.hover_until(
        lambda: odometry and odometry[-1].twist.covariance[0] < 1, None, send_odometry
    )
    drone.hover_until(
        lambda: drone.poses and drone.poses[-1].pose.pose.position.z > map_from_base[2, 3] + 2,
        render_frames(is_over_water=True)[0],
        lambda stamp_ns: send_odometry(stamp_ns, 0.2),
    )
    assert all(fix.status.status == FIX for fix in drone.fixes)
    assert np.abs(to_local_m(drone.fixes[-1]) - POSES[0][:2, 3]).max() < 0.5
    assert odometry[-1].twist.twist.linear.z > 0.5


def test_contradictory_priors_are_reported_and_not_followed(drone):
    harness = drone.harness
    gnss_publisher = harness.node.create_publisher(NavSatFix, "gnss", 10)
    pose_publisher = harness.node.create_publisher(PoseWithCovarianceStamped, "initialpose", 10)
    distant_pose = create_pose_with_covariance_msg(make_pose(np.eye(3), [900, 0, 0]), np.eye(6))

    def send_priors(stamp_ns):
        header = create_header(stamp_ns, "map")
        gnss = NavSatFix(header=header, latitude=ORIGIN_DEG[0] + 0.001, longitude=ORIGIN_DEG[1])
        gnss.status.status = FIX
        gnss_publisher.publish(gnss)
        pose_publisher.publish(PoseWithCovarianceStamped(header=header, pose=distant_pose))

    drone.hover_until(
        lambda: (
            has_diagnostic(harness, "localiser", "the GNSS is 101 m from", "900, 0 m is off")
            and drone.has_fix_status(FIX)
        ),
        before_publish=send_priors,
    )
    assert np.abs(to_local_m(drone.fixes[-1]) - POSES[0][:2, 3]).max() < 0.5


def test_map_track_and_debug_image_are_published_for_rviz(drone):
    harness, grids = drone.harness, []
    harness.node.create_subscription(OccupancyGrid, "localiser/map", grids.append, STATIC_QOS)
    paths = harness.collect_messages(Path, "localiser/path")
    images = harness.collect_messages(Image, "localiser/debug_image")
    drone.hover_until(lambda: grids and paths and images)
    info, ground = grids[0].info, create_ground()
    corner = info.origin.position
    assert (corner.x, corner.y) == pytest.approx(-ground.half_extent_m, abs=0.1)
    assert info.width * info.resolution == pytest.approx(2 * ground.half_extent_m[0], abs=0.1)
    cells = np.reshape(grids[0].data, (info.height, info.width))[::-2, ::2]
    assert np.corrcoef(cells[2:-2, 2:-2].ravel(), ground.image[2:-2, 2:-2].ravel())[0, 1] < -0.9
    assert np.abs(parse_pose_message(paths[-1].poses[-1].pose) - POSES[0]).max() < 0.5
    assert images[-1].encoding == "bgr8" and np.std(images[-1].data) > 10


def test_fix_is_lost_off_the_map_and_recovers(drone):
    def has_lost_position():
        has_failed_attempt = any(fix.status.status == NO_FIX for fix in drone.map_fixes)
        return (
            has_failed_attempt
            and drone.has_fix_status(NO_FIX)
            and has_diagnostic(drone.harness, "localiser", "no position")
        )

    drone.hover_until(has_lost_position, render_frames(is_over_water=True)[0])
    assert np.isnan([drone.fixes[-1].latitude, drone.fixes[-1].longitude]).all()
    drone.hover_until(
        lambda: drone.has_fix_status(FIX) and any(f.status.status == FIX for f in drone.map_fixes)
    )
    assert np.abs(to_local_m(drone.fixes[-1]) - POSES[0][:2, 3]).max() < 0.5


def test_single_frame_yields_a_fix_and_a_failure_stays_reported(drone):
    harness = drone.harness
    assert call_service(harness, Trigger, "localiser/reset").success
    drone.publish_frame(render_frames(is_over_water=True)[0])
    harness.wait_until(
        lambda: has_diagnostic(harness, "localiser", "no map fix"), RESPONSE_TIMEOUT_S
    )
    assert call_service(harness, Trigger, "localiser/reset").success
    view = drone.publish_frame(render_frames()[3])
    fix = wait_for_message(harness, drone.map_fixes, view)
    assert fix.status.status == FIX and np.abs(to_local_m(fix) - POSES[3][:2, 3]).max() < 0.5


def test_invalid_calibration_yields_no_fix_and_is_reported(drone):
    def publish_frame():
        frame = assign_next_stamp(render_frames()[0])
        messages = drone.player.build_messages(frame)
        messages["camera_info"].k[:] = 0
        drone.player.publish(messages, frame.view.stamp_ns)

    publish_until(
        drone.harness,
        publish_frame,
        lambda: (
            drone.has_fix_status(NO_FIX)
            and has_diagnostic(drone.harness, "localiser", "calibration")
        ),
    )
    drone.hover_until(lambda: drone.has_fix_status(FIX))


def test_attitude_and_height_topics_are_used(drone):
    harness = drone.harness
    imu, height = (
        harness.node.create_publisher(Imu, "imu", 10),
        harness.node.create_publisher(Float64, "height", 10),
    )
    drone.hover_until(
        lambda: has_diagnostic(harness, "localiser", "imu has no valid attitude", "no valid height")
    )

    def send_attitude(stamp_ns, error_rad):
        message = Imu(header=create_header(stamp_ns + 50_000_000, FRAME_ID))
        orientation = convert_rotation_to_quaternion(
            convert_vector_to_rotation([error_rad, 0, 0]) @ POSES[0][:3, :3]
        )
        quaternion = message.orientation
        quaternion.x, quaternion.y, quaternion.z, quaternion.w = orientation.tolist()
        imu.publish(message)

    def create_diagnostic_predicate(expected_message):
        return lambda: has_diagnostic(harness, "localiser", expected_message)

    drone.hover_until(
        create_diagnostic_predicate("contradicts the given attitude"),
        before_publish=lambda ns: send_attitude(ns, 0.6),
    )

    def send_height():
        height.publish(Float64(data=200.0))
        drone.publish_frame(render_frames()[0], stamp_ns=harness.node.get_clock().now().nanoseconds)

    publish_until(harness, send_height, create_diagnostic_predicate("not the given 200 m"), 0.1)


def test_clock_jump_and_reset_restart_the_search(drone):
    drone.hover_until(lambda: drone.has_fix_status(FIX))
    jumps = drone.harness.get_status("localiser")["clock_jumps"]
    drone.publish_frame(render_frames()[7], stamp_ns=10**9)
    drone.hover_until(
        lambda: (
            drone.has_fix_status(FIX)
            and drone.harness.get_status("localiser")["clock_jumps"] > jumps
        )
    )
    assert call_service(drone.harness, Trigger, "localiser/reset").success
    drone.hover_until(lambda: drone.has_fix_status(FIX) and drone.map_fixes, render_frames()[7])
    fix = wait_for_message(drone.harness, drone.fixes, drone.publish_frame(render_frames()[7]))
    assert np.abs(to_local_m(fix) - POSES[7][:2, 3]).max() < 0.5


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [({"localiser.start": "48.0,19.0"}, "outside the map"), ({"localiser.map": ""}, "no map")],
)
def test_invalid_map_or_start_terminates_the_node_with_the_cause(
    harness, tmp_path, changes, expected_message
):
    harness.start_node("localiser", write_map_settings(tmp_path) | changes)
    assert harness.processes["localiser"].wait(RESPONSE_TIMEOUT_S) == INVALID_SETTINGS_EXIT_STATUS
    assert expected_message in harness.read_log("localiser")


@pytest.mark.skipif(not shutil.which("ros2"), reason="no ros2 command")
def test_launch_file_starts_the_localiser(harness, tmp_path):
    harness.environment["XDG_CACHE_HOME"] = str(tmp_path)
    arguments = [f"map:={write_map_settings(tmp_path)['localiser.map']}", "start:=47.0001,19.0"]
    arguments.append(f"namespace:={harness.node.get_namespace()}")
    harness.start_process(
        "launch", ["ros2", "launch", "-n", "corr_ros", "localiser.launch.py", *arguments]
    )
    harness.wait_until_ready("localiser")
    drone = Drone(harness)
    drone.hover_until(lambda: drone.has_fix_status(FIX))
    assert np.abs(to_local_m(drone.fixes[-1]) - POSES[0][:2, 3]).max() < 0.5


@pytest.mark.skipif(not shutil.which("ros2"), reason="no ros2 command")
def test_flight_launch_file_connects_camera_localiser_and_autopilot(harness, tmp_path):
    from mavlink_endpoint import MavlinkEndpoint, create_origin, encode_message, mavlink

    endpoint = MavlinkEndpoint("ArduPilot", create_origin(*ORIGIN_DEG, 200.0))
    ground = replace(create_ground(), elevations_m=np.zeros(create_ground().image.shape, "f4"))
    arguments = write_map_settings(tmp_path) | {
        "dem": write_dem(tmp_path / "dem.tif", ground, 200.0),
        "localiser.height_datum": "sea_level",
        "geoid_height": 47.3,
        "mounting": MOUNTING,
        "connection": endpoint.connection,
        "namespace": harness.node.get_namespace(),
    }
    arguments["map"] = arguments.pop("localiser.map")
    command = ["ros2", "launch", "-n", "corr_ros", "flight.launch.py"]
    harness.start_process("launch", command + [f"{k}:={v}" for k, v in arguments.items()])
    harness.wait_until_ready("localiser", "autopilot")
    drone, map_from_base = Drone(harness), POSES[0] @ invert_pose(BASE_FROM_CAMERA)
    xyzw = convert_rotation_to_quaternion(NED_FROM_ENU @ map_from_base[:3, :3] @ FRD_FROM_FLU)

    def publish_frame():
        endpoint.receive_messages("HEARTBEAT")
        stamp_ns = harness.node.get_clock().now().nanoseconds
        boot_time_ms = stamp_ns // 10**6 % 2**31
        latitude, longitude = round(1e7 * (ORIGIN_DEG[0] + 0.001)), round(1e7 * ORIGIN_DEG[1])
        for message in (
            mavlink.MAVLink_attitude_quaternion_message(boot_time_ms, *np.roll(xyzw, 1), 0, 0, 0),
            mavlink.MAVLink_gps_raw_int_message(0, 3, latitude, longitude, 0, 1, 1, 0, 0, 9),
        ):
            endpoint.send_bytes(encode_message(message))
        drone.publish_frame(render_frames()[0], stamp_ns=stamp_ns)

    def is_connected():
        message = harness.get_status("localiser")["message"]
        has_all_inputs = "the GNSS is 101 m" in message and "no valid" not in message
        return has_all_inputs and endpoint.receive_messages("ODOMETRY")

    with endpoint.socket:
        harness.wait_until(lambda: endpoint.receive_messages("HEARTBEAT"))
        publish_until(harness, publish_frame, is_connected, 0.05)
        odometry = endpoint.receive_messages("ODOMETRY")[-1]
    assert (odometry.y, odometry.x, -odometry.z) == pytest.approx(POSES[0][:3, 3], abs=0.5)
    assert abs(np.roll(odometry.q, -1) @ xyzw) > 0.9999
