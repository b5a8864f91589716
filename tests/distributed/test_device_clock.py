"""An accelerator's waiting, on a made-up stream whose progress the tests set."""

import threading

import pytest
import torch.distributed as dist

from shoal.distributed import watchdog
from shoal.distributed.device_clock import DeviceClock


class Stream:
    """Its events complete at `times`, in milliseconds, and any further ones never do."""

    def __init__(self, *times):
        self.times = list(times)

    def Event(self, enable_timing):
        return Event(self)


class Event:
    def __init__(self, stream):
        self._stream = stream

    def record(self):
        self.time = self._stream.times.pop(0) if self._stream.times else None

    def query(self):
        return self.time is not None

    def elapsed_time(self, other):
        return other.time - self.time


def test_waiting_is_the_devices_though_the_calls_return_at_once(monkeypatch):
    clock = DeviceClock(Stream(10, 40, 100, 110, 900, 905))
    monkeypatch.setattr(watchdog, "_current", watchdog._Watchdog(dist.HashStore(), 0, 1, 9, clock))
    monkeypatch.setattr(watchdog, "_spent", threading.local())
    watchdog.waited(lambda: None)
    watchdog.naming_peers(lambda: None)
    assert watchdog.seconds_waited() == pytest.approx((30 + 10 + 5) / 1000)
    watchdog.stop()


def test_rank_whose_device_never_reached_the_collective_is_blamed():
    store, dogs = dist.HashStore(), []
    for rank, times in enumerate([(1, 2, 3), (1, 2), (1, 2, 3)]):
        clock = DeviceClock(Stream(*times))
        for waits in (True, False, True, False):
            clock.mark(waits)
        dogs.append(watchdog._Watchdog(store, rank, 3, 20, clock))
    try:
        assert dogs[0].explain().startswith("rank 1 ")
        assert "its device's work" in dogs[0].verdict
    finally:
        for dog in dogs:
            dog.close()
