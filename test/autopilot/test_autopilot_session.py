"""Each field is decoded as the firmware's receiver does, and compared with the ground truth."""

import math
from dataclasses import replace
from datetime import datetime, timedelta, timezone

import numpy as np
import pytest
from mavlink_endpoint import create_heartbeat, create_origin, mavlink, transmit_message
from pyproj import Geod, Proj

from corr_ros.autopilot.config import AutopilotConfig
from corr_ros.autopilot.session import AutopilotSession
from corr_ros.autopilot.state import VehicleState
from corr_ros.core.config import update_config
from corr_ros.errors import SettingError
from corr_ros.geometry.poses import convert_quaternion_to_rotation, convert_vector_to_rotation

START_TIME = datetime(2026, 3, 4, 12, 30, tzinfo=timezone.utc)
ORIGIN = -33.6, 179.95, 200.0
# Heading 60 degrees, with the nose 0.2 rad down and the right wing 0.1 rad down.
YAW, PITCH, ROLL = (convert_vector_to_rotation(v) for v in np.diag([0.1, 0.2, math.pi / 6])[::-1])
STATE = VehicleState(
    0,
    -33.5,
    -179.9,
    520.0,
    YAW @ PITCH @ ROLL,
    np.diag([2.0, 3.0, 4.0, 0.01, 0.02, 0.03]) ** 2,
    np.array([10.0, 5.0, 1.0]),
    0.4,
)


class Vehicle:
    def __init__(self, firmware, origin=ORIGIN, **settings):
        self.time_s, self.messages, self.firmware = 0.0, [], firmware
        self.session = AutopilotSession(
            AutopilotConfig(**settings),
            lambda message: self.messages.append(transmit_message(message)),
            self.get_time_ns,
        )
        self.advance_time(0)
        if origin:
            self.deliver_message(create_origin(*origin))

    def get_time_ns(self):
        return round(START_TIME.timestamp()) * 10**9 + round(self.time_s * 1e9)

    def deliver_message(self, message, system_id=1):
        self.session.handle_message(transmit_message(message, system_id), self.time_s)

    def advance_time(self, duration_s):
        for _ in range(max(round(duration_s / 0.02), 1)):
            self.time_s += min(duration_s, 0.02)
            self.deliver_message(create_heartbeat(self.firmware))
            self.session.run_timers(self.time_s)

    def send_state(self, age_s=0.0, **changes):
        stamp_ns = self.get_time_ns() - round(age_s * 1e9)
        self.session.send_state(replace(STATE, stamp_ns=stamp_ns, **changes), self.time_s)

    def list_messages(self, name):
        return [message for message in self.messages if message.get_type() == name]


def test_gps_input_has_the_position_time_velocity_and_accuracy():
    vehicle = Vehicle("ArduPilot")
    vehicle.send_state()
    gps = vehicle.list_messages("GPS_INPUT")[-1]
    assert (gps.fix_type, gps.gps_id, gps.ignore_flags) == (3, 1, 0)
    assert (gps.lat, gps.lon, gps.alt, gps.yaw) == (-335_000_000, -1_799_000_000, 520, 6000)
    assert (gps.vn, gps.ve, gps.vd) == (5, 10, -1)
    accuracies = gps.horiz_accuracy, gps.vert_accuracy, gps.speed_accuracy
    assert accuracies == pytest.approx((3, 4, 0.4))
    gps_time = timedelta(weeks=gps.time_week, milliseconds=gps.time_week_ms)
    assert datetime(1980, 1, 6, tzinfo=timezone.utc) + gps_time - START_TIME == timedelta(0, 18)


def test_north_and_an_unknown_velocity_are_not_sent_as_zero():
    vehicle = Vehicle("ArduPilot")
    northward = convert_vector_to_rotation([0, 0, math.pi / 2])
    vehicle.send_state(enu_from_base=northward, velocity_m_s=None)
    gps, odometry = (vehicle.list_messages(name)[-1] for name in ("GPS_INPUT", "ODOMETRY"))
    assert (gps.yaw, gps.ignore_flags, gps.speed_accuracy) == (36_000, 8 + 16, 50)
    assert np.isnan([odometry.vx, odometry.vy, odometry.vz, odometry.velocity_covariance[0]]).all()


@pytest.mark.parametrize(("firmware", "frame_id"), [("ArduPilot", 20), ("PX4", 1)])
def test_odometry_is_in_the_frames_and_projection_of_the_firmware(firmware, frame_id):
    vehicle = Vehicle(firmware)
    vehicle.send_state()
    (odometry,) = vehicle.list_messages("ODOMETRY")
    assert bool(vehicle.list_messages("GPS_INPUT")) == (firmware == "ArduPilot")
    assert (odometry.frame_id, odometry.child_frame_id, odometry.z) == (frame_id, 12, -320)
    assert odometry.time_usec == vehicle.get_time_ns() // 1000
    if firmware == "PX4":
        projection = Proj(proj="aeqd", R=6_371_000, lat_0=ORIGIN[0], lon_0=ORIGIN[1])
        longitude, latitude = projection(odometry.y, odometry.x, inverse=True)
    else:
        latitude = ORIGIN[0] + odometry.x * 89.83204953368922e-7
        scale = math.cos(math.radians((latitude + ORIGIN[0]) / 2))
        longitude = ORIGIN[1] + odometry.y * 89.83204953368922e-7 / scale - 360
    assert (latitude, longitude) == pytest.approx(STATE.geodetic[:2], abs=1e-7)
    ned_from_body = convert_quaternion_to_rotation(np.roll(odometry.q, -1))
    roll, pitch, yaw = map(convert_vector_to_rotation, np.diag([0.1, -0.2, math.pi / 3]))
    assert ned_from_body == pytest.approx(yaw @ pitch @ roll, abs=1e-6)
    assert ned_from_body @ [odometry.vx, odometry.vy, odometry.vz] == pytest.approx([5, 10, -1])
    stds = np.sqrt(np.take(odometry.pose_covariance, [0, 6, 11, 15, 18, 20]))
    assert stds == pytest.approx([3, 2, 4, 0.02, 0.01, 0.03])
    assert np.take(odometry.velocity_covariance, [0, 6, 11]) == pytest.approx([0.16] * 3)


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"age_s": 0.6}, "0.60 s old"),
        ({"age_s": -3600}, "-3600.00 s old"),
        ({"covariance": 1e5 * np.eye(6)}, "standard error is 316 m"),
    ],
)
def test_unusable_position_is_sent_as_no_fix(changes, expected_message):
    vehicle = Vehicle("ArduPilot")
    vehicle.send_state(**changes)
    vehicle.advance_time(0.2)
    assert {gps.fix_type for gps in vehicle.list_messages("GPS_INPUT")} == {1}
    assert not vehicle.list_messages("ODOMETRY")
    assert expected_message in vehicle.session.describe_issue()


def test_position_is_never_repeated_after_the_input_stops():
    vehicle = Vehicle("ArduPilot")
    vehicle.messages.clear()
    vehicle.send_state()
    vehicle.advance_time(2)
    fix_types = [gps.fix_type for gps in vehicle.list_messages("GPS_INPUT")]
    assert fix_types[0] == 3 and set(fix_types[1:]) == {1} and len(fix_types) > 1.5 * 5
    assert len(vehicle.list_messages("ODOMETRY")) == 1


@pytest.mark.parametrize("velocity_m_s", [np.array([0.0, 60.0, 0.0]), None])
def test_reset_counter_counts_jumps_and_gaps_at_a_limited_rate(velocity_m_s):
    vehicle = Vehicle("PX4")
    for index in range(100):
        vehicle.advance_time(1.5 if index == 80 else 0.02)
        north_m = 60 * vehicle.time_s + 40 * (index >= 41)
        latitude_deg = Geod(ellps="WGS84").fwd(0, STATE.latitude_deg, 0, north_m)[1]
        covariance = 0.01 * np.eye(6)
        vehicle.send_state(
            latitude_deg=latitude_deg, velocity_m_s=velocity_m_s, covariance=covariance
        )
    counts = [odometry.reset_counter for odometry in vehicle.list_messages("ODOMETRY")]
    assert np.bincount(counts).tolist() == [9, 8, 4]


def test_origin_is_set_only_after_the_autopilot_confirms_that_it_has_none():
    vehicle = Vehicle("PX4", origin=None)
    for index in range(40):
        assert index > 20 or not vehicle.list_messages("SET_GPS_GLOBAL_ORIGIN")
        target = (1, 197) if 18 <= index <= 20 else (255, 190)  # this node, or a ground station
        vehicle.deliver_message(
            mavlink.MAVLink_command_ack_message(mavlink.MAV_CMD_REQUEST_MESSAGE, 4, 0, 0, *target)
        )
        vehicle.send_state()
        vehicle.advance_time(0.2)
    (origin,) = vehicle.list_messages("SET_GPS_GLOBAL_ORIGIN")
    assert (origin.target_system, origin.latitude, origin.altitude) == (1, -335_000_000, 520_000)
    assert not vehicle.list_messages("ODOMETRY") and "origin" in vehicle.session.describe_issue()


def test_origin_is_requested_periodically_and_its_change_is_a_reset():
    vehicle = Vehicle("PX4")
    for altitude_m in (200.0, 200.0, 230.0):
        vehicle.deliver_message(create_origin(*ORIGIN[:2], altitude_m))
        vehicle.send_state(velocity_m_s=np.zeros(3))
        vehicle.advance_time(0.8)
    sent = [(odometry.z, odometry.reset_counter) for odometry in vehicle.list_messages("ODOMETRY")]
    assert sent == [(-320, 0), (-320, 0), (-290, 1)]
    parameters = [command.param1 for command in vehicle.list_messages("COMMAND_LONG")]
    assert parameters.count(mavlink.MAVLINK_MSG_ID_GPS_GLOBAL_ORIGIN) == 3


def test_another_vehicle_gets_no_positions():
    vehicle = Vehicle("ArduPilot", system_id=2)
    vehicle.send_state()
    assert {message.get_type() for message in vehicle.messages} == {"HEARTBEAT"}
    assert "autopilot.system_id=1" in vehicle.session.describe_issue()


def test_timesync_requests_are_answered_with_the_clock_of_the_stamps():
    vehicle = Vehicle("PX4")
    for tc1 in (0, 5):
        vehicle.deliver_message(mavlink.MAVLink_timesync_message(tc1, 1234))
    (response,) = vehicle.list_messages("TIMESYNC")
    assert (response.tc1, response.ts1) == (vehicle.get_time_ns(), 1234)


def test_readings_are_stamped_without_jitter_and_a_reboot_clears_the_origin():
    vehicle = Vehicle("PX4")
    start_ns = vehicle.get_time_ns()
    for boot_time_ms, arrival_s in [(5000, 0.0), (5100, 0.17), (5200, 0.2), (40, 0.3)]:
        vehicle.time_s = arrival_s
        vehicle.deliver_message(
            mavlink.MAVLink_attitude_quaternion_message(boot_time_ms, 1, 0, 0, 0, 0, 0, 0)
        )
    assert [r.stamp_ns - start_ns for r in vehicle.session.readings] == [0, 1e8, 2e8, 3e8]
    vehicle.advance_time(0.02)
    vehicle.send_state()
    assert not vehicle.list_messages("ODOMETRY")


@pytest.mark.parametrize(("gps_id", "expected_count"), [(0, 0), (1, 1)])
def test_own_gps_input_and_forward_ranges_are_not_read_back(gps_id, expected_count):
    vehicle = Vehicle("ArduPilot", gps_id=gps_id)
    vehicle.deliver_message(mavlink.MAVLink_gps_raw_int_message(0, 3, 1, 1, 1, 1, 1, 0, 0, 9))
    vehicle.deliver_message(mavlink.MAVLink_distance_sensor_message(0, 1, 900, 500, 0, 0, 0, 0))
    assert len(vehicle.session.readings) == expected_count


@pytest.mark.parametrize("text", ["flight.tlog", "udpin:14550", "udpout:localhost:70000", "ttyS0"])
def test_invalid_connection_is_rejected(text):
    with pytest.raises(SettingError, match="expected udpin:HOST:PORT"):
        update_config(AutopilotConfig(), {"connection": text})
