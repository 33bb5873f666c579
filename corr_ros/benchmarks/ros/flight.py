"""Plays a rendered flight to the localiser node, and collects its positions."""

import math
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from geometry_msgs.msg import PoseWithCovarianceStamped
from sensor_msgs.msg import NavSatFix, NavSatStatus

from corr_ros.core.config import flatten_settings
from corr_ros.core.types import Frame
from corr_ros.geometry.arrays import Floats
from corr_ros.io.formats.fixes import FixRow
from corr_ros.io.messages.camera_info import get_header_stamp_ns
from corr_ros.io.messages.transform_tree import TransformTree
from corr_ros.pipelines.config import PipelineConfig
from corr_ros.ros.context import spin_until
from corr_ros.ros.tools.node_harness import NodeHarness
from corr_ros.ros.tools.player import FramePlayer


class PlayedFlight(NamedTuple):
    rows: list[FixRow]  # one for each frame that the localiser processed
    duration_s: float  # of the playback
    cpu_time_s: float  # of the nodes, during the playback


def play_flight(
    harness: NodeHarness,
    frames: Sequence[Frame],
    config: PipelineConfig,
    node_names: Sequence[str],
    is_real_time: bool,
) -> PlayedFlight:
    """Start the nodes `node_names`, and play `frames` to them.

    Unless `is_real_time`, each frame waits for the map search of the previous one, so frames must
    be at least `localiser.fix_interval_s` apart.
    """
    for name in node_names:
        harness.start_node(name, flatten_settings(config), ["camera:=drone"])
    fixes, attempts = (
        harness.collect_messages(NavSatFix, f"localiser/{x}") for x in ("fix", "map_fix")
    )
    poses = harness.collect_messages(PoseWithCovarianceStamped, "localiser/pose")
    player = FramePlayer(harness.node, frames[0], camera="drone")
    player.publish_static_transforms(TransformTree())  # that of the IMU
    harness.wait_until_ready(*node_names)
    player.wait_for_subscribers(harness.monitor)

    def has_search_ended(frame_index: int) -> bool:
        return len(attempts) > frame_index

    def wait_for_searches() -> Iterator[Frame]:
        for index, frame in enumerate(frames):
            yield frame
            harness.wait_until(partial(has_search_ended, index), 60)

    def read_clocks_s() -> Floats:
        return np.array([time.monotonic(), sum(map(harness.read_cpu_time_s, node_names))])

    start_clocks_s = read_clocks_s()
    player.play(frames if is_real_time else wait_for_searches(), 1.0 if is_real_time else math.inf)
    duration_s, cpu_time_s = (read_clocks_s() - start_clocks_s).tolist()
    harness.wait_until(lambda: fixes, 60)
    last_ns = frames[-1].view.stamp_ns
    spin_until(harness.node, lambda: get_header_stamp_ns(fixes[-1].header) == last_ns, 10)
    results = {get_header_stamp_ns(fix.header): _is_fix(fix) for fix in attempts}
    heights_m = {get_header_stamp_ns(pose.header): pose.pose.pose.position.z for pose in poses}
    rows = (_build_fix_row(fix, results, heights_m) for fix in fixes)
    rows_by_stamp = {row.stamp_ns: row for row in rows}  # a late fix repeats its stamp
    return PlayedFlight(list(rows_by_stamp.values()), duration_s, cpu_time_s)


def _is_fix(fix: NavSatFix) -> bool:
    return bool(fix.status.status == NavSatStatus.STATUS_FIX)


def _build_fix_row(fix: NavSatFix, results: dict[int, bool], heights_m: dict[int, float]) -> FixRow:
    """Convert `fix`. `results` records, by stamp, whether each map search succeeded."""
    stamp_ns = get_header_stamp_ns(fix.header)
    row = FixRow("", stamp_ns=stamp_ns, attempted=int(stamp_ns in results))
    if not _is_fix(fix):
        return row
    covariance = np.reshape(fix.position_covariance, (3, 3))
    return row.replace_covariance(covariance)._replace(
        latitude_deg=fix.latitude,
        longitude_deg=fix.longitude,
        status="fix" if results.get(stamp_ns) else "tracked",
        height_m=heights_m.get(stamp_ns, math.nan),
    )
