"""`python -m outsize` is the `outsize` command."""

from outsize.cli.main import main

if __name__ == "__main__":
    main()
