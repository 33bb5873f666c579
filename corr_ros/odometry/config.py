"""Settings of the odometry."""

from typing import Literal

from corr_ros.core.config import Config, declare_setting

MAX_KEYFRAMES = 60  # a landmark's observer mask is one 64-bit integer


class OdometryConfig(Config):
    mode: Literal["auto", "mono", "stereo", "rgbd", "none"] = declare_setting(
        "auto", "auto: stereo or RGB-D if the source has it, otherwise mono. none: no odometry."
    )
    max_side_px: int = declare_setting(
        1280, "Larger images are downscaled to this side length.", 160, 4096
    )
    landmarks: int = declare_setting(
        600, "Number of image grid cells; each cell gets one landmark.", 50, 4000
    )
    keyframes: int = declare_setting(30, "Keyframes in the local map.", 4, MAX_KEYFRAMES)
    window: int = declare_setting(
        8, "Number of newest keyframes that bundle adjustment optimises.", 1, 20
    )
    keyframe_parallax: float = declare_setting(
        0.08,
        "Translation, relative to the scene depth, after which a keyframe is added. An IMU "
        "multiplies it by 1.5.",
        0.001,
        1,
    )
    min_inliers: int = declare_setting(
        20, "Tracking is lost with fewer inlier landmarks than this.", 8, 1000
    )
    max_lost_s: float = declare_setting(
        1.0, "Relocalisation timeout, after which a new map starts at the last pose.", 0, 3600
    )
    recovery_features: int = declare_setting(
        3000,
        "ORB features for the first recovery attempt; the second uses the detector's count.",
        100,
        100_000,
    )
    ignore_bottom: float = declare_setting(
        0.0, "Fraction of the image height, from the bottom, that shows the robot itself.", 0, 0.8
    )
    self_calibrate: bool = declare_setting(
        True, "Estimate the rolling shutter and small calibration errors online."
    )
    use_imu: bool = declare_setting(
        True, "Fuse the IMU, if the input has one and its transform to the camera."
    )
    wheel_topic: str = declare_setting(
        "", "A nav_msgs/Odometry topic of wheel odometry, which predicts the motion. Empty: none."
    )
    range_topic: str = declare_setting(
        "",
        "A sensor_msgs/Range topic of a rangefinder along the optical axis, which gives one "
        "camera its scale. Empty: none.",
    )
    planar: bool = declare_setting(
        False, "Nodes only: keep the base in odom's xy plane, without roll or pitch."
    )
    depth_noise: float = declare_setting(
        0.01,
        "RGB-D: standard deviation of a depth of 1 m, in metres. It grows with depth.",
        1e-4,
        1,
    )
