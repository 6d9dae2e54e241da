import hashlib
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from outsize import optim
from outsize.kernels import launch, threads
from outsize.tables import EmbeddingBag


def train():
    """Uses none of torch's parallel operators, which hang in a forked child."""
    random = torch.Generator().manual_seed(0)
    table = EmbeddingBag(60_000, 19, mode="sum", seed=1, dtype=torch.bfloat16)
    optimizer = optim.RowwiseAdagrad(table.parameters(), lr=0.1)
    for _ in range(3):
        ids = torch.randint(240, (1500, 20), generator=random) ** 2
        optimizer.zero_grad()
        table(ids).backward(torch.randn(1500, 19, generator=random).bfloat16())
        optimizer.step()
    return hashlib.sha256(table.weight.detach().view(torch.int16).numpy()).hexdigest()


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def test_bits_do_not_depend_on_the_number_of_threads(set_threads):
    results = set()
    for count in (1, 2, 3, 7):
        set_threads(count)
        results.add(train())
    assert len(results) == 1


def test_kernels_run_on_torchs_own_threads(set_threads):
    set_threads(2)
    assert threads.current_team().numbering


def test_the_fallback_pool_gives_the_same_bits(monkeypatch):
    expected, team = train(), threads._pool_team(3)
    monkeypatch.setattr(launch, "current_team", lambda: team)
    assert train() == expected


def test_several_python_threads_may_launch_at_once():
    expected = train()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: train(), range(4), timeout=120)) == [expected] * 4


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_its_parents_threads(set_threads):
    set_threads(2)
    expected = train()
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    child = context.Process(target=lambda: results.put(train()))
    child.start()
    try:
        assert results.get(timeout=60) == expected
    finally:
        child.kill()
        child.join()


@pytest.mark.parametrize(
    ("group", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 32),
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/pod/own", {"pod/cpu.max": "300000 100000", "pod/own/cpu.max": "max 100000"}, 3),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 32),
        (
            "1:cpu,cpuacct:/hidden",
            {"cpu,cpuacct/cpu.cfs_quota_us": "50", "cpu,cpuacct/cpu.cfs_period_us": "100"},
            1,
        ),
    ],
)
def test_the_cores_are_those_of_the_containers_quota(tmp_path, monkeypatch, group, files, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(32)))
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": group}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert threads.usable_cores(tmp_path) == cores
