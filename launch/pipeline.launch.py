"""All three stages in one process."""

from corr_ros.ros.launching import describe_launch


def generate_launch_description():
    return describe_launch(["pipeline"])
