"""`outsize kernels`"""

import json
from typing import Annotated

import typer

from outsize.errors import ArgumentError
from outsize.units import format_size


def command(
    widths: Annotated[str, typer.Option(help="Row widths, separated by commas.")] = "1,3,16,64",
    dtypes: Annotated[str, typer.Option(help="Of float32, bfloat16 and float16.")] = "float32",
    as_json: Annotated[bool, typer.Option("--json", help="Print a list of objects.")] = False,
) -> None:
    """Compile kernels ahead of their first use, and list what each costs.

    They go to the folder that OUTSIZE_CACHE names, or else to ~/.cache/outsize.
    """
    from outsize.kernels.ahead import compile_ahead
    from outsize.kernels.catalog import kernels_for

    try:
        numbers = [int(width) for width in widths.split(",")]
    except ValueError:
        raise ArgumentError(f'--widths takes whole numbers, as in 16,64, not "{widths}".') from None
    costs = []
    for kernel in kernels_for(numbers, [dtype.strip() for dtype in dtypes.split(",")]):
        costs.append(cost := compile_ahead(kernel))
        if not as_json:
            print(
                f"{cost.name:32}{cost.seconds:6.2f} s{format_size(cost.peak_bytes):>12}", flush=True
            )
    if as_json:
        print(json.dumps([cost._asdict() for cost in costs], indent=2))
