"""Homographies straight from camera images, by the estimator's IHN mode."""

from corr_ros.ros.launching import describe_launch


def generate_launch_description():
    return describe_launch(["estimator"], homography="ihn", pose="false")
