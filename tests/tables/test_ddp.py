import os
import subprocess
import sys
from pathlib import Path


def test_stock_ddp_averages_a_table_in_ram_and_refuses_a_keyed_one(tmp_path):
    worker = Path(__file__).with_name("ddp_worker.py")
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    children = [
        subprocess.Popen([sys.executable, worker, rank, tmp_path / "store"], env=environment)
        for rank in "01"
    ]
    try:
        assert [child.wait(timeout=180) for child in children] == [0, 0]
    finally:
        for child in children:
            child.kill()
