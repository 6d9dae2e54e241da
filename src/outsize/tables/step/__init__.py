"""What a training step passes through: `resolve`, `pool`, `lookup`, `gradient`, then `update`."""
