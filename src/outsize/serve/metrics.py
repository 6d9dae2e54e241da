"""Prometheus metrics, under TensorFlow Serving's names. Times are in microseconds, as there.

The library's own counters take a lock, and would add `_total` to a name. So the counts are kept
here, and it only writes them out. A request is counted once, for its version, and a model's
figures are added up when they are read.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from operator import add
from typing import NamedTuple

from prometheus_client import generate_latest
from prometheus_client.core import (
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
    UnknownMetricFamily,
)
from prometheus_client.registry import Collector

from outsize.serve.codes import Code

_PREFIX = ":tensorflow:serving:"
_MICROSECONDS = [round(10 * 1.8**power, 3) for power in range(33)]
_SIZES = [float(2**power) for power in range(11)]
# So that a scrape sees a version's last requests, though versions may follow each other quickly.
_ENDED_VERSIONS_KEPT = 4


class _Histogram:
    def __init__(self, bounds: Sequence[float] = _MICROSECONDS) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += value

    def absorb(self, other: "_Histogram") -> None:
        self._counts = list(map(add, self._counts, other._counts))
        self._sum += other._sum

    def add_to(self, family: HistogramMetricFamily, labels: Sequence[str]) -> None:
        names = [*map(str, self._bounds), "+Inf"]
        buckets = list(zip(names, accumulate(self._counts), strict=True))
        family.add_metric(labels, buckets, self._sum)


class ModelMetrics:
    """A version's counts. Or a model's, of all that its `versions` do not hold."""

    def __init__(self) -> None:
        self.requests: Counter[Code] = Counter()
        self.latencies: defaultdict[tuple[str, str], _Histogram] = defaultdict(_Histogram)
        self.runs: defaultdict[str, _Histogram] = defaultdict(_Histogram)
        self.waits = _Histogram()
        self.batches = _Histogram(_SIZES)
        self.restarts = 0
        self.versions: defaultdict[int, ModelMetrics] = defaultdict(ModelMetrics)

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

    def forget_versions(self, running: Collection[int]) -> None:
        """But for the last few that have ended. The model's own figures keep their counts."""
        for number in [n for n in self.versions if n not in running][:-_ENDED_VERSIONS_KEPT]:
            self._absorb(self.versions.pop(number))

    def total(self) -> "ModelMetrics":
        """A copy that another thread may read, and whose own figures include its versions'."""
        total = ModelMetrics()
        total._absorb(self)
        for number, counts in self.versions.items():
            total._absorb(counts)
            total.versions[number]._absorb(counts)
        return total

    def _absorb(self, other: "ModelMetrics") -> None:
        self.requests.update(other.requests)
        for key, latency in other.latencies.items():
            self.latencies[key].absorb(latency)
        for platform, run in other.runs.items():
            self.runs[platform].absorb(run)
        self.waits.absorb(other.waits)
        self.batches.absorb(other.batches)
        self.restarts += other.restarts


class Reading(NamedTuple):
    model: str
    total: ModelMetrics
    available: Collection[int] = ()


def exposition(readings: Iterable[Reading], dropped: Mapping[str, int]) -> bytes:
    return generate_latest(_Families(readings, dropped))


class _Families(Collector):
    def __init__(self, readings: Iterable[Reading], dropped: Mapping[str, int]) -> None:
        self._readings, self._dropped = list(readings), dropped

    def collect(self) -> Iterator[Metric]:
        yield from self._of_models()
        yield from self._of_versions()
        dropped = UnknownMetricFamily(
            "outsize_log_dropped_count", "Records that could not be written.", labels=["log"]
        )
        for name, count in self._dropped.items():
            dropped.add_metric([name], count)
        yield dropped

    def _of_models(self) -> Iterable[Metric]:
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
        for name, model, _ in self._readings:
            for code, count in model.requests.items():
                requests.add_metric([name, code.name], count)
            for (api, entrypoint), latency in model.latencies.items():
                latency.add_to(latencies, [name, api, entrypoint])
            for platform, run in model.runs.items():
                run.add_to(runs, [name, "Predict", platform])
            model.waits.add_to(waits, [name])
            model.batches.add_to(batches, [name])
            restarts.add_metric([name], model.restarts)
        return requests, latencies, runs, waits, batches, restarts

    def _of_versions(self) -> Iterable[Metric]:
        prefix, labels = "outsize_version_", ["model_name", "version"]
        states = GaugeMetricFamily(prefix + "available", "1 while it is served.", labels=labels)
        requests = UnknownMetricFamily(
            prefix + "request_count", "Requests answered.", labels=[*labels, "status"]
        )
        latencies = HistogramMetricFamily(
            prefix + "request_latency", "Of a success.", labels=labels
        )
        runs = HistogramMetricFamily(prefix + "runtime_latency", "Of a batch.", labels=labels)
        for name, model, available in self._readings:
            for number, counts in model.versions.items():
                own = [name, str(number)]
                states.add_metric(own, number in available)
                for code, count in counts.requests.items():
                    requests.add_metric([*own, code.name], count)
                for family, parts in ((latencies, counts.latencies), (runs, counts.runs)):
                    if parts:
                        whole = _Histogram()
                        for part in parts.values():
                            whole.absorb(part)
                        whole.add_to(family, own)
        return states, requests, latencies, runs
