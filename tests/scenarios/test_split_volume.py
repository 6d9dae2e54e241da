import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

PATH = Path(__file__).parents[2] / "examples" / "split_volume.py"
EXAMPLE = runpy.run_path(str(PATH))


def outcomes(printed):
    """Return each way's size, the resident GiB of each process, and the error."""
    lines = re.findall(r"(\w+): (\d+)³ in \S+ s, (.*) GiB resident, error (\S+)", printed)
    return {
        way: (int(size), [*map(float, peaks.split(" + "))], float(error))
        for way, size, peaks, error in lines
    }


def test_a_volume_larger_than_the_memory_granted_runs_three_ways(capsys):
    EXAMPLE["main"](["--size", "321", "--memory", "120MiB"])
    ways = outcomes(capsys.readouterr().out)
    assert [(way, len(peaks)) for way, (_, peaks, _) in ways.items()] == [
        ("file", 1),
        ("slabs", 2),
        ("layers", 2),
    ]
    assert all(0 < error < 1e-5 for _, _, error in ways.values())


def test_the_check_finds_a_wrong_plane_anywhere():
    noise, largest_error = EXAMPLE["Noise"](24), EXAMPLE["largest_error"]
    with torch.no_grad():
        result = EXAMPLE["TwoLayers"]()(noise.planes(0, 24))[0, 0]
    assert largest_error(result, noise) < 1e-5
    assert largest_error(result[11:], noise, 11) < 1e-5
    for axis in range(3):
        wrong = result.clone()
        wrong.select(axis, 13).add_(1e-3)
        assert largest_error(wrong, noise) > 9e-4


@pytest.mark.big
@pytest.mark.parametrize(
    ("way", "size", "most_gibibytes"),
    [("file", 1024, [1.6]), ("slabs", 1024, [5.6, 5.6]), ("layers", 900, [12.5, 7.1])],
)
def test_the_example_runs_at_its_reported_size(way, size, most_gibibytes):
    """Each process may hold its own tensors, the 1 GiB granted, and 0.6 GiB of torch."""
    run = subprocess.run([sys.executable, PATH, way], capture_output=True, text=True, timeout=900)
    assert run.returncode == 0, run.stderr
    found, peaks, error = outcomes(run.stdout)[way]
    assert found == size
    assert all(peak < most for peak, most in zip(peaks, most_gibibytes, strict=True))
    assert error < 1e-5
