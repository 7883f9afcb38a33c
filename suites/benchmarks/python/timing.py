"""Times functions in interleaved bursts."""

import time
from collections.abc import Callable, Sequence
from typing import Any


def _time_burst(call: Callable[[], Any]) -> float:
    """Returns the minimum time of `call` over a burst of at least 30 ms."""
    times: list[float] = []
    while sum(times) < 0.03:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def measure_min_seconds(calls: Sequence[Callable[[], Any]], round_count: int = 3) -> list[float]:
    """Returns each call's minimum time. Calls alternate, so that noise affects them equally."""
    bursts = [[_time_burst(call) for call in calls] for _ in range(round_count)]
    return [min(times) for times in zip(*bursts, strict=True)]
