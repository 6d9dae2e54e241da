"""What `outsize train` does: read a job from a file or from flags, run it, and save the model."""
