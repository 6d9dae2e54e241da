from typing import Annotated

from typer import Option


def command(
    rows: Annotated[int, Option(min=1000, help="The length of the click log.")] = 200_000,
) -> None:
    """Generate a click log, train models on it, serve them, and get a user's top ten."""
    from outsize.cli.demo import run_demo

    run_demo(rows)
