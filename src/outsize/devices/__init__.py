"""GPUs: choosing them, and moving tensors to and from them. The CPU is accepted throughout."""
