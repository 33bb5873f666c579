"""The MAVLink dialogue with one autopilot. It has no connection or thread of its own."""

import math
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from pymavlink.dialects.v20 import common as mavlink

from corr_ros.autopilot import messages
from corr_ros.autopilot.config import AutopilotConfig
from corr_ros.autopilot.state import ResetCounter, VehicleState

COMPONENT_ID = mavlink.MAV_COMP_ID_VISUAL_INERTIAL_ODOMETRY
_FIRMWARES: dict[int, messages.Firmware] = {
    mavlink.MAV_AUTOPILOT_ARDUPILOTMEGA: "ArduPilot",
    mavlink.MAV_AUTOPILOT_PX4: "PX4",
}
_STREAM_RATES_HZ = {
    mavlink.MAVLINK_MSG_ID_ATTITUDE_QUATERNION: 30,
    mavlink.MAVLINK_MSG_ID_DISTANCE_SENSOR: 10,
    mavlink.MAVLINK_MSG_ID_GPS_RAW_INT: 5,
}
_HEARTBEAT_PERIOD_S, _HEARTBEAT_TIMEOUT_S = 1.0, 3.0
_NO_FIX_PERIOD_S = 0.15  # ArduPilot takes a receiver below 5 Hz as unhealthy
_MISSING_ORIGIN_RESPONSE_COUNT = 3  # acknowledged requests, after which there is no origin
_CLOCK_SAMPLE_COUNT = 100
_MIN_REBOOT_STEP_MS = 1000
_MAX_HORIZONTAL_STD_M = 100.0  # ArduPilot would reduce a larger error to this
_MAX_READING_COUNT = 100


class SensorReading(NamedTuple):
    stamp_ns: int  # on the clock of `get_time_ns`
    message: Any  # ATTITUDE_QUATERNION, DISTANCE_SENSOR or GPS_RAW_INT


class AutopilotSession:
    """`get_time_ns` reads the clock of the states' stamps. Each `now_s` is a monotonic time."""

    def __init__(
        self,
        config: AutopilotConfig,
        send_message: Callable[[Any], None],
        get_time_ns: Callable[[], int],
    ) -> None:
        self._config, self._send_message, self._get_time_ns = config, send_message, get_time_ns
        self.readings: deque[SensorReading] = deque(maxlen=_MAX_READING_COUNT)
        self._reset_counter = ResetCounter()
        self._state: VehicleState | None = None  # the newest valid one
        self._no_fix_reason = "no position has arrived"
        self._other_system_id = 0
        self._origin_coordinates: tuple[int, int, int] | None = None  # the last received ones
        self._state_s = self._received_heartbeat_s = -math.inf
        self._sent_heartbeat_s = self._sent_gps_input_s = -math.inf
        self._reset_autopilot()

    def _reset_autopilot(self) -> None:
        self._firmware: messages.Firmware | None = None
        self._origin: Any = None
        self._origin_response_count = self._boot_time_ms = 0
        self._clock_offsets_ns: deque[int] = deque(maxlen=_CLOCK_SAMPLE_COUNT)

    def describe_issue(self) -> str:
        """Return why the autopilot is not getting every message that it accepts; else nothing."""
        if self._firmware is None:
            text = f"no heartbeat from ArduPilot or PX4 with system ID {self._config.system_id}"
            hint = f"; autopilot.system_id={self._other_system_id} is connected"
            return f"{text} on {self._config.connection}{hint if self._other_system_id else ''}"
        if self._state is None:
            return f"{self._firmware} gets no fix: {self._no_fix_reason}"
        if self._origin is None:
            return f"ODOMETRY is withheld until {self._firmware} reports its origin"
        return ""

    def send_state(self, state: VehicleState, now_s: float) -> None:
        """Send `state`, unless it is stale or too uncertain, or would exceed the rate."""
        age_s = (self._get_time_ns() - state.stamp_ns) / 1e9
        if abs(age_s) > self._config.timeout_s:
            self.clear_state(f"the position is {age_s:.2f} s old; see autopilot.timeout_s")
            return
        if state.horizontal_std_m > _MAX_HORIZONTAL_STD_M:
            self.clear_state(f"the position's standard error is {state.horizontal_std_m:.0f} m")
            return
        self._reset_counter.add_state(state)
        previous, self._state, self._state_s = self._state, state, now_s
        period_ns = round(1e9 / self._config.rate_hz)
        if previous and previous.stamp_ns // period_ns == state.stamp_ns // period_ns:
            return
        if self._firmware == "ArduPilot":
            self._send_gps_input(messages.build_gps_input(state, self._config.gps_id), now_s)
        if self._firmware and self._origin:
            reset_count = self._reset_counter.count
            self._send_message(
                messages.build_odometry(state, self._firmware, self._origin, reset_count)
            )

    def clear_state(self, reason: str) -> None:
        """Report no fix. ODOMETRY stops, because PX4 by default ignores a quality of -1."""
        self._state, self._no_fix_reason = None, reason

    def run_timers(self, now_s: float) -> None:
        """Send the periodic messages. Call this at 50 Hz or more."""
        if self._state and now_s - self._state_s > self._config.timeout_s:
            self.clear_state(f"no position has arrived for {self._config.timeout_s:g} s")
        if now_s - self._received_heartbeat_s > _HEARTBEAT_TIMEOUT_S:
            self._reset_autopilot()
        is_no_fix_due = self._state is None and now_s - self._sent_gps_input_s > _NO_FIX_PERIOD_S
        if self._firmware == "ArduPilot" and is_no_fix_due:
            self._send_gps_input(messages.build_no_fix_gps_input(self._config.gps_id), now_s)
        if now_s - self._sent_heartbeat_s >= _HEARTBEAT_PERIOD_S:
            self._sent_heartbeat_s = now_s
            identity = mavlink.MAV_TYPE_ONBOARD_CONTROLLER, mavlink.MAV_AUTOPILOT_INVALID
            self._send_message(
                mavlink.MAVLink_heartbeat_message(*identity, 0, 0, mavlink.MAV_STATE_ACTIVE, 3)
            )
            if self._firmware:
                self._request_data()

    def handle_message(self, message: Any, now_s: float) -> None:
        name = message.get_type()
        firmware = _FIRMWARES.get(message.autopilot) if name == "HEARTBEAT" else None
        source = message.get_srcSystem(), message.get_srcComponent()
        if source != (self._config.system_id, mavlink.MAV_COMP_ID_AUTOPILOT1):
            self._other_system_id = source[0] if firmware else self._other_system_id
        elif firmware:
            self._firmware, self._received_heartbeat_s = firmware, now_s
        elif name == "TIMESYNC" and message.tc1 == 0:  # PX4 converts our stamps with the response
            self._send_message(mavlink.MAVLink_timesync_message(self._get_time_ns(), message.ts1))
        elif name == "GPS_GLOBAL_ORIGIN":
            self._set_origin(message)
        elif name == "COMMAND_ACK" and message.command == mavlink.MAV_CMD_REQUEST_MESSAGE:
            # A ground station's requests are acknowledged too.
            self._origin_response_count += message.target_component == COMPONENT_ID
        elif name == "ATTITUDE_QUATERNION" or (
            name == "DISTANCE_SENSOR"
            and message.orientation == mavlink.MAV_SENSOR_ROTATION_PITCH_270
            and message.signal_quality != 1  # invalid
        ):
            self.readings.append(SensorReading(self._convert_boot_time(message), message))
        elif name == "GPS_RAW_INT" and (self._firmware == "PX4" or self._config.gps_id != 0):
            self.readings.append(SensorReading(self._get_time_ns(), message))  # not our own fix

    def _set_origin(self, origin: Any) -> None:
        """Another origin moves every position in ODOMETRY, which is a reset."""
        coordinates = origin.latitude, origin.longitude, origin.altitude
        self._reset_counter.count += self._origin_coordinates not in (None, coordinates)
        self._origin, self._origin_coordinates = origin, coordinates

    def _convert_boot_time(self, message: Any) -> int:
        """Return the stamp of `message`, taking the lowest recent latency as zero."""
        if message.time_boot_ms < self._boot_time_ms - _MIN_REBOOT_STEP_MS:
            self._reset_autopilot()
        self._boot_time_ms, boot_time_ns = message.time_boot_ms, message.time_boot_ms * 1_000_000
        self._clock_offsets_ns.append(self._get_time_ns() - boot_time_ns)
        return int(boot_time_ns + min(self._clock_offsets_ns))

    def _request_data(self) -> None:
        if self._origin is None or not self._clock_offsets_ns:
            for message_id, rate_hz in _STREAM_RATES_HZ.items():
                self._send_command(mavlink.MAV_CMD_SET_MESSAGE_INTERVAL, message_id, 1e6 / rate_hz)
        is_origin_missing = self._origin_response_count >= _MISSING_ORIGIN_RESPONSE_COUNT
        if self._origin is None and self._state and is_origin_missing:
            self._send_message(messages.build_set_origin(self._state, self._config.system_id))
            self._origin_response_count = 0
        # Even a known origin is requested, because the announcement of a change may be lost.
        self._send_command(
            mavlink.MAV_CMD_REQUEST_MESSAGE, mavlink.MAVLINK_MSG_ID_GPS_GLOBAL_ORIGIN, 0
        )

    def _send_command(self, command: int, first: float, second: float) -> None:
        target = self._config.system_id, mavlink.MAV_COMP_ID_AUTOPILOT1
        self._send_message(
            mavlink.MAVLink_command_long_message(*target, command, 0, first, second, 0, 0, 0, 0, 0)
        )

    def _send_gps_input(self, message: Any, now_s: float) -> None:
        self._sent_gps_input_s = now_s
        self._send_message(message)
