"""Streams and events. Work runs at once, and vector clocks tell what it was sure to come after."""

import contextlib
import functools
import itertools
import threading

import torch

COUNT = 2
lock = threading.RLock()
host_clock = {}  # for each stream, the last tick that the host has waited for
pending = []  # (stream, tick, action): what happens once somebody has waited for a copy
_numbers = itertools.count()


class Current(threading.local):
    def __init__(self):
        self.device, self.streams = 0, {}


current = Current()


def number_of(device):
    if device is not None and not isinstance(device, int):
        device = torch.device(device).index
    if device is not None and not 0 <= device < COUNT:
        raise RuntimeError("CUDA error: invalid device ordinal")
    return current.device if device is None else device


def merge(clock, other):
    with lock:
        clock.update({stream: max(tick, clock.get(stream, 0)) for stream, tick in other.items()})


def settle(clock):
    with lock:
        due = [entry for entry in pending if clock.get(entry[0], 0) >= entry[1]]
        pending[:] = [entry for entry in pending if entry not in due]
        for _, _, action in due:
            action()


def wait_on_host(clock):
    merge(host_clock, clock)
    settle(host_clock)


class Event:
    def __init__(self, enable_timing=False, blocking=False):
        self.clock = {}

    def record(self, stream=None):
        self.clock = dict((stream or current_stream()).clock)

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def synchronize(self):
        wait_on_host(self.clock)

    def query(self):
        return all(host_clock.get(stream, 0) >= tick for stream, tick in self.clock.items())


class Stream:
    def __init__(self, device=None, priority=0):
        self.device = torch.device("sim", number_of(device))
        self.name = f"stream {next(_numbers)} of {self.device}"
        self.clock = {}
        every_stream.append(self)

    def tick(self):
        merge(self.clock, host_clock)
        self.clock[self] = self.clock.get(self, 0) + 1
        return self.clock[self]

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        merge(self.clock, event.clock)

    def wait_stream(self, other):
        merge(self.clock, other.clock)

    def synchronize(self):
        wait_on_host(self.clock)


every_stream = []


@functools.cache
def _default_stream(number):
    return Stream(number)


def default_stream(device=None):
    return _default_stream(number_of(device))


def current_stream(device=None):
    return current.streams.get(number_of(device)) or default_stream(device)


def set_stream(chosen):
    current.device, current.streams[chosen.device.index] = chosen.device.index, chosen


@contextlib.contextmanager
def stream(chosen):
    before = current.device, dict(current.streams)
    try:
        if chosen is not None:
            set_stream(chosen)
        yield
    finally:
        current.device, current.streams = before


def synchronize(device=None):
    for each in every_stream:
        if each.device.index == number_of(device):
            each.synchronize()
