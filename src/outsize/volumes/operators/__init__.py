"""One rule for each of torch's operators: how it enters the graph, and its footprint."""
