"""Two simulated GPUs, `sim:0` and `sim:1`: a torch device with host memory and CPU arithmetic.

Like CUDA it refuses mixed devices, `.numpy()`, use after a fork and more memory than it has, and
runs backward passes on a thread of its own. Unlike CUDA it reports a missing wait between streams.
It says nothing about speed, cuDNN, NCCL or compiled Triton code.
"""
