"""What `outsize demo` does. It is here because it drives both the trainer and the server."""
