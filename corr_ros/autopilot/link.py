"""A MAVLink 2 connection, and the thread that serves it."""

import time
from collections.abc import Callable
from threading import Lock, Thread
from typing import Any

from pymavlink import mavutil
from pymavlink.dialects.v20 import common as mavlink

from corr_ros.autopilot.config import AutopilotConfig
from corr_ros.autopilot.session import COMPONENT_ID, AutopilotSession
from corr_ros.autopilot.state import VehicleState

_TIMER_PERIOD_S, _RECONNECT_PERIOD_S = 0.02, 1.0


class AutopilotLink:
    """Opens `config.connection`, and reopens it after an error. Its methods are thread-safe.

    It has its own thread because PX4 discards a TIMESYNC response that takes over 10 ms.
    """

    def __init__(self, config: AutopilotConfig, get_time_ns: Callable[[], int]) -> None:
        self._config, self._lock = config, Lock()
        self._session = AutopilotSession(config, self._send_message, get_time_ns)
        self.readings = self._session.readings
        self._connection: Any = None
        self._codec: Any = None
        self._error_message = ""
        self._thread = Thread(target=self._run, name="mavlink", daemon=True)
        self._thread.start()

    def send_state(self, state: VehicleState) -> None:
        with self._lock:
            self._session.send_state(state, time.monotonic())

    def clear_state(self, reason: str) -> None:
        with self._lock:
            self._session.clear_state(reason)

    def describe_issue(self) -> str:
        if not self._thread.is_alive():
            return "the MAVLink thread has stopped; see the log"
        with self._lock:
            return self._error_message or self._session.describe_issue()

    def _run(self) -> None:
        while True:
            try:
                self._open_connection()
                while True:
                    self._serve_connection()
            except OSError as error:
                self._error_message = f"{self._config.connection}: {error}"
            with self._lock:
                if self._connection is not None:
                    self._connection.close()
                self._connection = None
            time.sleep(_RECONNECT_PERIOD_S)

    def _open_connection(self) -> None:
        name = self._config.connection
        # `mavlink_connection` takes a device with a colon, as in /dev/serial/by-path, for a host.
        open_connection = mavutil.mavserial if name.startswith("/") else mavutil.mavlink_connection
        connection = open_connection(name, self._config.baud_rate)
        # The connection's own codec starts at MAVLink 1, which has no ODOMETRY.
        codec = mavlink.MAVLink(connection, self._config.system_id, COMPONENT_ID)
        codec.robust_parsing = True
        with self._lock:
            self._connection, self._codec, self._error_message = connection, codec, ""

    def _serve_connection(self) -> None:
        is_readable = self._connection.select(_TIMER_PERIOD_S)
        with self._lock:
            data = self._connection.recv(4096) if is_readable else b""
            for message in (data and self._codec.parse_buffer(data)) or ():
                self._session.handle_message(message, time.monotonic())
            self._session.run_timers(time.monotonic())

    def _send_message(self, message: Any) -> None:
        if self._connection is not None:
            self._codec.send(message)
