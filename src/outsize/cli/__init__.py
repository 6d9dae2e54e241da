"""The `outsize` command: parse arguments, call one function, print."""
