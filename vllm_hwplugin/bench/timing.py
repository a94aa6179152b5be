"""Times contenders in turns, so that a machine whose speed drifts treats them all alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

ROUNDS = 9
SAMPLE_SECONDS = 0.002
# A contender that has used this much stops after three samples.
SECONDS_EACH = 0.15

# Makes so many calls, and returns the seconds that they took.
Timer = Callable[[int], float]
# Returns one measurement of the seconds that a call takes.
Sampler = Callable[[], float]


@dataclass(frozen=True)
class Timing:
    microseconds: float
    # The distance between the quartiles, as a fraction of the median.
    spread: float


def sampler_of(call: Callable[[], Any], device: str) -> Sampler:
    synchronize = getattr(torch, device).synchronize

    def timer(calls: int) -> float:
        synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        synchronize()
        return time.perf_counter() - start

    return lambda: sample(timer)


def measure(samplers: Mapping[str, Sampler]) -> dict[str, Timing]:
    samples: dict[str, list[float]] = {name: [] for name in samplers}
    for turn in range(ROUNDS):
        for name, sampler in samplers.items():
            if turn >= 3 and sum(samples[name]) > SECONDS_EACH:
                continue
            samples[name].append(sampler())
    return {name: _summarise(seconds) for name, seconds in samples.items()}


def sample(timer: Timer) -> float:
    """Seconds for one call. The short runs before the last one warm the caches and the threads."""
    calls, seconds = 1, timer(1)
    if seconds > 10 * SAMPLE_SECONDS:
        return seconds
    while (seconds := timer(calls)) < SAMPLE_SECONDS:
        calls *= 4 if seconds < SAMPLE_SECONDS / 4 else 2
    return seconds / calls


def _summarise(seconds: list[float]) -> Timing:
    low, median, high = statistics.quantiles(seconds, n=4, method="inclusive")
    return Timing(median * 1e6, (high - low) / median)
