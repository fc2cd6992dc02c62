"""How a search stops."""

import signal

import pytest

from ssd_tune.search.interrupts import Interrupts


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_only_the_first_signal_interrupts(number):
    seen = []
    before = signal.signal(number, lambda *_: seen.append(number))
    try:
        with Interrupts().installed():
            with pytest.raises(KeyboardInterrupt):
                signal.raise_signal(number)
            signal.raise_signal(number)  # while the results are being written
        assert not seen
        signal.raise_signal(number)
        assert seen == [number]
    finally:
        signal.signal(number, before)
