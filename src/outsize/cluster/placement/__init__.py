"""One model over several workers."""
