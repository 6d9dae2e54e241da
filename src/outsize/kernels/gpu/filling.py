from torch import Tensor


def fill(
    table: Tensor,
    seed: int,
    normal: bool,
    shift: float,
    scale: float,
    numbering: tuple[int, int] = (0, 1),
) -> None:
    """Set the rows to the very values that the CPU's `fill` gives them."""
    raise NotImplementedError
