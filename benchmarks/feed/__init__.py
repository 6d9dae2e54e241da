"""The feed against torch's DataLoader, and the cost and quality of training on record files."""
