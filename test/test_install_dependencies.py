import pytest

from install_dependencies import get_requirements

PROJECT = {
    "dependencies": ["numpy>=1.22"],
    "optional-dependencies": {
        "ros": ["ros-rclpy"],
        "torch": ["torch>=2.3"],
        "train": ["corr_ros[torch]", "matplotlib"],
    },
}


def test_extras_are_expanded_without_corr_ros_itself():
    assert get_requirements(PROJECT, []) == ["numpy>=1.22"]
    assert get_requirements(PROJECT, ["train"]) == ["numpy>=1.22", "torch>=2.3", "matplotlib"]


@pytest.mark.parametrize("extra", ["ros", "tourch"])
def test_a_second_ros_and_unknown_extras_are_rejected(extra):
    with pytest.raises(SystemExit, match=f"one of torch, train; got '{extra}'"):
        get_requirements(PROJECT, [extra])
