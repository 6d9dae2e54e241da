"""End a program in every way, and print the value that its table then opens with.

python endings.py FOLDER
"""

import atexit
import contextlib
import functools
import gc
import json
import multiprocessing
import os
import sys
import threading
from pathlib import Path
from sys import exit as leave

import torch

from outsize.cli import main as cli
from outsize.tables import Embedding

IDS = torch.arange(4)
kept = []


def work(path, end, is_kept):
    """The last flush holds ones, and the table twos."""
    table = Embedding(4, 2, path=path)
    if is_kept:
        kept.append(table)
    table.put(IDS, torch.ones(4, 2))
    table.flush()
    table.put(IDS, torch.full((4, 2), 2.0))
    end()


def raises(error):
    raise error


def catches_its_exit():
    with contextlib.suppress(SystemExit):
        sys.exit(1)


def in_thread(job):
    (thread := threading.Thread(target=job)).start()
    thread.join()


def in_child(job):
    (child := multiprocessing.get_context("fork").Process(target=job)).start()
    child.join()


def in_command(job):
    cli._run = lambda _: job() or 0
    cli.main()


ENDS = {
    "returns": lambda: None,
    "exits with 0": lambda: sys.exit(0),
    "catches its exit": catches_its_exit,
    "exits with a message": lambda: sys.exit("diverged"),
    "exits by the builtin": lambda: exit(1),
    "exits by an imported name": lambda: leave(1),
    "raises": lambda: raises(KeyError("as intended")),
}
PLACES = {
    "script": lambda job: job(),
    "thread": in_thread,
    "child": in_child,
    "command": in_command,
}


def main(folder):
    atexit.register(os._exit, 0)  # This runs last, and saves the time that unloading torch takes.
    torch.set_num_threads(1)
    work(folder / "kernels", lambda: None, False)
    gc.freeze()
    found = {}
    for place, name, is_kept in ((p, e, k) for p in PLACES for e in ENDS for k in (False, True)):
        path = folder / f"{place}-{name}-{is_kept}"
        if not (child := os.fork()):
            PLACES[place](functools.partial(work, path, ENDS[name], is_kept))
            return
        os.waitpid(child, 0)
        found.setdefault(name, {})[path.name] = float(Embedding(4, 2, path=path).take(IDS).mean())
    print(json.dumps(found), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
