"""Go from an empty kernel cache to a trained table, and show what compiling cost.

Nothing is compiled at install. Each kernel compiles alone when it is first needed.
"""

import os
import tempfile
import time
from pathlib import Path

import torch

from outsize import optim
from outsize.tables import EmbeddingBag


def peak_megabytes() -> float:
    kilobytes = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    return int(kilobytes) * 1024 / 1e6


def main() -> None:
    torch.manual_seed(0)
    torch.optim.SGD([torch.zeros(1)])  # Let torch finish its own imports before we measure.
    with tempfile.TemporaryDirectory() as cache:
        os.environ["OUTSIZE_CACHE"] = cache
        before, start = peak_megabytes(), time.perf_counter()

        table = EmbeddingBag(None, 32, mode="mean")
        optimizer = optim.Adam(table.parameters(), lr=0.1)
        ids = torch.randint(2**62, (256, 4))
        losses = []
        for _ in range(50):
            optimizer.zero_grad()
            loss = (table(ids) - 1).square().mean()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())

        kernels = sorted(path.stem for path in Path(cache).rglob("*.bin"))
        print(f"loss {losses[0]:.4f} -> {losses[-1]:.4f}")
        print(f"compiled {len(kernels)} kernels: {', '.join(kernels)}")
        print(f"{time.perf_counter() - start:.1f} s in all")
        print(f"{peak_megabytes() - before:.0f} MB added to the peak resident size")


if __name__ == "__main__":
    main()
