"""Prometheus metrics, under TensorFlow Serving's names. Times are in microseconds, as there.

The library's own counters take a lock, and would add `_total` to a name. So the counts are kept
here, and it only writes them out.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

from prometheus_client import generate_latest
from prometheus_client.core import HistogramMetricFamily, Metric, UnknownMetricFamily
from prometheus_client.registry import Collector

from outsize.serve.codes import Code

_PREFIX = ":tensorflow:serving:"
_MICROSECONDS = [round(10 * 1.8**power, 3) for power in range(33)]
_SIZES = [float(2**power) for power in range(11)]


class _Histogram:
    def __init__(self, bounds: Sequence[float] = _MICROSECONDS) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += value

    def add_to(self, family: HistogramMetricFamily, labels: Sequence[str]) -> None:
        names = [*map(str, self._bounds), "+Inf"]
        buckets = list(zip(names, accumulate(self._counts), strict=True))
        family.add_metric(labels, buckets, self._sum)


class ModelMetrics:
    def __init__(self) -> None:
        self.requests: Counter[Code] = Counter()
        self.latencies: defaultdict[tuple[str, str], _Histogram] = defaultdict(_Histogram)
        self.runs: defaultdict[str, _Histogram] = defaultdict(_Histogram)
        self.waits = _Histogram()
        self.batches = _Histogram(_SIZES)
        self.restarts = 0

    def answered(self, api: str, entrypoint: str, code: Code, seconds: float) -> None:
        self.requests[code] += 1
        if code is Code.OK:
            self.latencies[api, entrypoint].observe(seconds * 1e6)

    def ran(self, platform: str, seconds: float, waits: Sequence[float]) -> None:
        """One batch, with the time that each of its requests had spent in the queue."""
        self.runs[platform].observe(seconds * 1e6)
        self.batches.observe(len(waits))
        for wait in waits:
            self.waits.observe(wait * 1e6)


def exposition(models: Iterable[tuple[str, ModelMetrics]]) -> bytes:
    return generate_latest(_Families(models))


class _Families(Collector):
    def __init__(self, models: Iterable[tuple[str, ModelMetrics]]) -> None:
        self._models = models

    def collect(self) -> Iterator[Metric]:
        def histogram(name: str, meaning: str, *labels: str) -> HistogramMetricFamily:
            return HistogramMetricFamily(name, meaning, labels=["model_name", *labels])

        requests = UnknownMetricFamily(
            _PREFIX + "request_count", "Requests answered.", labels=["model_name", "status"]
        )
        restarts = UnknownMetricFamily(
            "outsize_restart_count", "Model processes that crashed or hung.", labels=["model_name"]
        )
        latencies = histogram(_PREFIX + "request_latency", "Of a success.", "API", "entrypoint")
        runs = histogram(_PREFIX + "runtime_latency", "Of a batch.", "API", "runtime")
        waits = histogram(_PREFIX + "batching_session:queuing_latency", "Time in the queue.")
        batches = histogram("outsize_batch_requests", "Requests in a batch.")
        for name, model in self._models:
            for code, count in model.requests.items():
                requests.add_metric([name, code.name], count)
            for (api, entrypoint), latency in model.latencies.items():
                latency.add_to(latencies, [name, api, entrypoint])
            for platform, run in model.runs.items():
                run.add_to(runs, [name, "Predict", platform])
            model.waits.add_to(waits, [name])
            model.batches.add_to(batches, [name])
            restarts.add_metric([name], model.restarts)
        yield from (requests, latencies, runs, waits, batches, restarts)
