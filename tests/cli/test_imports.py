import gc
import sys
import threading

from outsize.cli.imports import importing_meanwhile


def test_imports_beside_a_block_end_with_it_and_leave_no_trace(tmp_path, monkeypatch):
    (tmp_path / "slow_library.py").write_text("import time\ntime.sleep(0.05)\nREADY = True")
    (tmp_path / "broken_library.py").write_text("1 / 0")
    monkeypatch.syspath_prepend(tmp_path)
    before = sys.getswitchinterval(), gc.isenabled()
    with importing_meanwhile(["broken_library", "slow_library"]):
        pass
    assert sys.modules.pop("slow_library").READY
    assert (sys.getswitchinterval(), gc.isenabled()) == before
    assert "outsize-imports" not in [thread.name for thread in threading.enumerate()]
