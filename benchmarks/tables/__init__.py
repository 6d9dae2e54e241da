"""Tables and optimizers against FBGEMM, TorchRec and torch. docs/benchmarks.md has the method."""
