"""The model server against Triton and MLServer, and under loads and swaps."""
