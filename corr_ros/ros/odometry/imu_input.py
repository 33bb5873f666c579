"""A node's IMU: discovery, subscriptions, and the samples of each processed frame."""

import time
from collections.abc import Callable
from functools import partial

from sensor_msgs.msg import Imu

from corr_ros.core.types import Frame
from corr_ros.errors import InputError
from corr_ros.io.calibration.imu import read_imu_description
from corr_ros.io.messages.camera_topics import StreamSelection
from corr_ros.io.messages.cdr import deserialise_cdr, warm_up_cdr
from corr_ros.io.messages.imu_assembler import ImuAssembler, ImuSelection
from corr_ros.io.messages.imu_topics import IMU_QUEUE_DEPTH, IMU_TYPE, find_imu_topics
from corr_ros.io.messages.transform_tree import TransformTree
from corr_ros.ros.inputs import get_remapped_topic
from corr_ros.ros.nodes.base import StageNode
from corr_ros.ros.topics import AdaptiveSubscription

_MAX_CANDIDATES = 4
_SEARCH_PERIOD_S = 1.0  # after the first frame


class ImuInput:
    """Buffers every sample outside the node's input queue, so that only frames are dropped.

    `on_sample` is called after each message of the selected IMU.
    """

    def __init__(
        self, node: StageNode, transforms: TransformTree, on_sample: Callable[[ImuSelection], None]
    ) -> None:
        self._node, self._transforms, self._on_sample = node, transforms, on_sample
        self._requested_topic = get_remapped_topic(node, "imu")
        self._streams: StreamSelection | None = None
        self._assembler: ImuAssembler | None = None
        self._subscriptions: dict[str, AdaptiveSubscription] = {}
        self._next_search_s, self._calibration_error = 0.0, ""
        self._has_frame = self._is_late = False
        warm_up_cdr(IMU_TYPE)

    @property
    def error_message(self) -> str:
        """Why frames lack the IMU that the graph has or the user named; otherwise empty."""
        if self._assembler is None:
            return self._calibration_error
        if self._requested_topic and not self._assembler.streams:
            return f"nothing publishes {IMU_TYPE} on {self._requested_topic}"
        return self._assembler.error_message

    def update_subscriptions(self, streams: StreamSelection | None) -> None:
        """Follow the IMUs of the camera `streams`; only the selected one, once there is one."""
        if streams is None:
            return
        if streams != self._streams or time.monotonic() > self._next_search_s:
            self._next_search_s = time.monotonic() + _SEARCH_PERIOD_S * self._has_frame
            self._search_topics(streams)
        topics = self._assembler.topics if self._assembler else []
        for topic in self._subscriptions.keys() - topics:
            self._subscriptions.pop(topic).close()
        for topic in topics:
            if topic not in self._subscriptions:
                callback = partial(self._handle_message, topic)
                self._subscriptions[topic] = AdaptiveSubscription(
                    self._node, [Imu], [topic], callback, IMU_QUEUE_DEPTH, is_raw=True
                )
            self._subscriptions[topic].update_subscriptions()

    def attach_samples(self, frame: Frame) -> Frame:
        """Return `frame` with the samples since the last processed frame. Call this on the worker.

        After one timeout, frames do not wait until the IMU has caught up by itself.
        """
        self._has_frame = True
        if (assembler := self._assembler) is None:
            return frame
        is_ready = partial(assembler.is_ready, frame)
        if not is_ready():
            timeout_s = 0 if self._is_late else self._node.config.input.imu_timeout_ms / 1e3
            self._node.wait_set_executor.wait_until(is_ready, timeout_s)
        self._is_late = not is_ready()
        return assembler.attach_samples(frame)

    def _search_topics(self, streams: StreamSelection) -> None:
        node, config = self._node, self._node.config
        if self._streams is None or streams.image != self._streams.image:
            self._assembler = None
            try:
                description = read_imu_description(
                    config.input, streams.image, streams.sensor == "stereo"
                )
                mounting = config.ros.camera_mounting
                self._assembler = ImuAssembler(
                    config.input, description, self._transforms, mounting
                )
            except (InputError, OSError) as error:
                self._calibration_error = str(error)
        self._streams = streams
        if self._assembler is None:
            return
        # Another namespace may belong to another robot.
        prefixes = f"{node.get_namespace().rstrip('/')}/", f"/{streams.image.split('/')[1]}/"
        types = {
            topic: IMU_TYPE
            for topic, message_types in node.get_topic_names_and_types()
            if IMU_TYPE in message_types
            and (self._requested_topic or topic.startswith(prefixes))
            and node.count_publishers(topic)
        }
        preferred_topic = self._assembler.description.topic
        candidates = find_imu_topics(types, streams.image, self._requested_topic, preferred_topic)
        self._assembler.set_candidates(candidates[:_MAX_CANDIDATES])

    def _handle_message(self, topic: str, data: bytes) -> None:
        if (assembler := self._assembler) is None:
            return
        try:
            assembler.add_message(
                topic, deserialise_cdr(IMU_TYPE, data), self._node.get_arrival_ns()
            )
            if (selection := assembler.selection) is not None:
                self._on_sample(selection)
        except Exception as error:  # as on the worker, only this message is lost
            self._node.report_error(error)
