"""How workers see that the others are alive.

Each worker hosts a TCPStore, its beacon. A native thread serves it, so it answers however long the
worker computes or holds the GIL. It falls silent when the process is frozen or cut off, and its
connections close when the process dies. No worker depends on a third to learn of a second.
"""

import json
import os
import queue
import threading

from torch.distributed import Store  # type: ignore[attr-defined]

from outsize.cluster import network
from outsize.cluster.verdicts import Farewell, Peer, Wait


class Beacon:
    """This worker's store: it holds our wait, and the farewells that peers have left."""

    def __init__(self, address: str) -> None:
        self._store = network.host_store(address)
        self._farewells: dict[int, Farewell] = {}
        self._store.set("wait", "null")
        self._store.set("farewells", "")
        self.port = port = self._store.port
        os.register_at_fork(after_in_child=lambda: network.disown_sockets(address, port))

    def show(self, wait: Wait) -> None:
        self._store.set("wait", json.dumps(wait))

    def farewells(self) -> dict[int, Farewell]:
        for line in self._store.get("farewells").splitlines()[len(self._farewells) :]:
            rank, fields = json.loads(line)
            self._farewells[rank] = Farewell(*fields)
        return self._farewells


class Probe:
    """Talks to one peer's beacon, on a thread, since a call to a frozen peer never returns."""

    def __init__(self, name: str, store: Store) -> None:
        self._name, self._store = name, store
        self._requests: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._asked = self._answered = 0
        self._wait: Wait | None = None
        self._gone, self._silence = False, 0.0
        # Now, since Python 3.12 starts no thread at exit, which is when we say farewell.
        threading.Thread(target=self._serve, name="outsize-probe", daemon=True).start()

    @property
    def busy(self) -> bool:
        return self._answered < self._asked and not self._gone

    def look(self, elapsed: float, farewell: Farewell | None, awaited: bool) -> Peer:
        """Report what is known, and ask again. `elapsed` is the time since the last look.

        A peer that has finished is silent only for as long as its last message is `awaited`.
        """
        silent = awaited if farewell else self.busy
        self._silence = elapsed + self._silence if silent else 0
        if not self.busy and farewell is None:
            self._request(None)
        return Peer(self._name, self._wait, farewell, self._gone, self._silence)

    def forget_silence(self) -> None:
        if not self.busy:
            self._silence = 0

    @property
    def gone(self) -> bool:
        return self._gone

    def tell(self, rank: int, farewell: Farewell) -> None:
        self._request(json.dumps([rank, farewell]) + "\n")

    def _request(self, line: str | None) -> None:
        self._asked += 1
        self._requests.put(line)

    def _serve(self) -> None:
        try:
            while True:
                if line := self._requests.get():
                    self._store.append("farewells", line)  # type: ignore[attr-defined]
                fields = json.loads(self._store.get("wait"))  # This also confirms the append.
                self._wait = fields and Wait(*fields)
                self._answered += 1
        except RuntimeError:
            self._gone = True
