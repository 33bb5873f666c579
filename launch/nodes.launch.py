"""The detector, the pruner and the estimator, each in a process of its own."""

from corr_ros.ros.launching import describe_launch


def generate_launch_description():
    return describe_launch(["detector", "pruner", "estimator"])
