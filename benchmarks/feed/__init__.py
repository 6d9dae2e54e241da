"""The feed against torch's DataLoader."""
