import signal
import time

import pytest

from corr_ros.cli.signals import interrupt_on_sigterm


class InterruptedFinaliser:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)


def test_an_interrupt_inside_a_finaliser_is_repeated():
    with pytest.raises(KeyboardInterrupt), interrupt_on_sigterm():
        InterruptedFinaliser()
        time.sleep(30)


def test_sigint_interrupts_a_background_job():
    previous_handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        with pytest.raises(KeyboardInterrupt), interrupt_on_sigterm():
            signal.raise_signal(signal.SIGINT)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
