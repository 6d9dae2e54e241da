import pytest
import torch

from outsize.errors import OutOfMemoryError
from outsize.storage import memory
from outsize.storage.memory import GrowingTensor, available_bytes


def lay_out(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


SYSTEM = {"proc/meminfo": "MemTotal: 9000 kB\nMemAvailable: 4000 kB\nSwapFree: 96 kB\n"}


def test_without_proc_nothing_is_known(tmp_path):
    assert available_bytes(tmp_path) is None


def test_swap_counts_as_available(tmp_path):
    assert available_bytes(lay_out(tmp_path, SYSTEM)) == 4096 * 1024


def test_the_tightest_enclosing_cgroup_decides(tmp_path):
    files = {
        "proc/self/cgroup": "0::/pod/box\n",
        "sys/fs/cgroup/pod/box/memory.max": "max\n",
        "sys/fs/cgroup/pod/memory.max": "1000\n",
        "sys/fs/cgroup/pod/memory.current": "900\n",
        "sys/fs/cgroup/pod/memory.stat": "anon 600\nactive_file 100\ninactive_file 200\n",
    }
    assert available_bytes(lay_out(tmp_path, SYSTEM | files)) == 400


def test_a_version_1_cgroup_is_read(tmp_path):
    files = {
        "proc/self/cgroup": "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
        "sys/fs/cgroup/memory/memory.usage_in_bytes": "700\n",
        "sys/fs/cgroup/memory/memory.stat": "total_active_file 1\ntotal_inactive_file 2\n",
    }
    assert available_bytes(lay_out(tmp_path, SYSTEM | files)) == 303


def test_growth_keeps_rows_and_adds_zeros_without_a_copy():
    grown = GrowingTensor((2, 3), torch.float32, "rows")
    pages = grown._pages
    grown.tensor[:] = 7
    grown.resize(1)
    grown.resize(1_000_000)
    assert grown.tensor[0].tolist() == [7, 7, 7]
    assert not grown.tensor[1:].any()
    assert grown._pages is pages


def test_a_view_taken_before_growth_stays_valid():
    grown = GrowingTensor((2, 3), torch.bfloat16, "rows")
    view = grown.tensor.fill_(7)[1]
    grown.resize(1_000_000)
    assert view.tolist() == grown.tensor[1].tolist() == [7, 7, 7]


def test_refused_growth_loses_nothing(monkeypatch):
    grown = GrowingTensor((2, 256), torch.float32, "rows")
    grown.tensor[:] = 7
    monkeypatch.setattr(memory, "available_bytes", lambda: 2**20)
    with pytest.raises(OutOfMemoryError, match=r"growing rows needs 1\.0 GiB .* 1\.0 MiB is avail"):
        grown.resize(1_000_000)
    assert torch.equal(grown.tensor, torch.full((2, 256), 7.0))
