"""One rule for each of torch's operators: how it enters the graph, and its footprint."""

from outsize.volumes.operators import (  # noqa: F401 (each registers its rules)
    convolution,
    dropout,
    norms,
    pooling,
    sampling,
    shapes,
    statistics,
)
