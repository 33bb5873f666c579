"""Settings of loop closure, maps and the occupancy grid."""

from typing import Literal

from corr_ros.core.config import Config, declare_group, declare_setting


class OccupancyGridConfig(Config):
    """Settings of the node's occupancy grid. Heights are above the origin of the base frame."""

    resolution_m: float = declare_setting(0.05, "Side length of a cell.", 0.01, 10)
    min_height_m: float = declare_setting(
        0.1, "Lower points are floor, and mark free space.", -100, 100
    )
    max_height_m: float = declare_setting(1.5, "Higher points are ignored.", -100, 100)
    max_range_m: float = declare_setting(
        5.0, "Points farther from the camera are ignored.", 0.1, 100
    )


class SlamConfig(Config):
    """Settings of SLAM, which `replay --slam` and the odometry node run."""

    enabled: bool = declare_setting(False, "Close loops and build a map beside the odometry.")
    map: str = declare_setting(
        "", "A saved map to load; this enables SLAM. Empty: start a new map."
    )
    mode: Literal["extend", "localise"] = declare_setting(
        "extend", "extend adds new areas to a loaded map; localise leaves it unchanged."
    )
    save_path: str = declare_setting(
        "", "The file that the save_map service writes. Empty: slam_map_ and the node's start time."
    )
    grid: OccupancyGridConfig = declare_group(OccupancyGridConfig)

    @property
    def is_active(self) -> bool:
        """Whether SLAM runs: it is enabled, or a map is named."""
        return self.enabled or bool(self.map)
