"""Workers find each other through a store, and connect."""

import contextlib
import json
import os
import socket
import time
import uuid
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore, Store  # type: ignore[attr-defined]

from outsize.cluster import network
from outsize.cluster.courier import TICK, Courier
from outsize.cluster.envelopes import Step
from outsize.cluster.liveness import Beacon, Probe, Watch, name_workers
from outsize.cluster.nccl import Nccl
from outsize.cluster.trust import Signer
from outsize.cluster.wire import Wire
from outsize.devices.choice import runtime
from outsize.errors import ArgumentError, ClusterError

_INTERFACE = "GLOO_SOCKET_IFNAME"


class Card(NamedTuple):
    nonce: str
    host: str
    pid: int
    address: str
    attempt: int


def connect(
    open_store: Callable[[], Store], key: bytes, rank: int, size: int, master: str, timeout: float
) -> tuple[Wire, int]:
    """Return this worker's wire, and the number of restarts that came before."""
    patience = max(10 * timeout, 60)  # Workers cannot be watched yet, and may start far apart.
    attempt = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"))
    address = network.address_towards(master)
    card = Card(uuid.uuid4().hex, socket.gethostname(), os.getpid(), address, attempt)
    missing = [peer for peer in range(size) if peer != rank]
    courier, waited = Courier(), 0.0

    def check() -> None:
        nonlocal waited
        if (waited := waited + TICK) > patience:
            raise ClusterError(
                f"worker {rank} waited {patience:g} s for {name_workers(missing or [rank])} to "
                f"join at {master}. Every worker must call cluster.join()."
            )

    def introduce() -> tuple[Store, list[Card], Watch]:
        store, cards = _call_roll(open_store(), rank, size, card, missing)
        if len(cards) != size or cards[rank] != card:  # An old roll would admit old signatures.
            raise ClusterError(f"another process has joined at {master} as worker {rank}.")
        own = _choose_address(rank, cards)
        beacon = Beacon(own)
        store.set(f"beacon/{rank}", json.dumps([own, beacon.port]))
        probes = {}
        for peer in (peer for peer in range(size) if peer != rank):
            missing[:] = [peer]
            host, port = json.loads(store.get(f"beacon/{peer}"))
            where = "" if network.is_loopback(host) else f" on {cards[peer].host}, {host}"
            name = f"worker {peer} (pid {cards[peer].pid}{where})"
            # The store's own timeout must never be the one that ends a wait.
            probes[peer] = Probe(name, network.reach_store(host, port, 2 * patience))
        return store, cards, Watch(rank, beacon, probes, courier, timeout)

    def open_groups() -> Any:
        # A group of our own keeps our messages apart from the user's calls to torch.distributed.
        own = PrefixStore("wire", store)
        with without_preempting():
            group = dist.ProcessGroupGloo(own, rank, size, timedelta(seconds=patience))
        signer.test_links(group, "wire")
        if not dist.is_initialized():
            default = PrefixStore("default", store)
            dist.init_process_group("gloo", store=default, rank=rank, world_size=size)
            signer.test_links(dist.group.WORLD, "default")
        return group

    try:
        store, cards, watch = courier.call(introduce, check)
        signer = Signer(key, json.dumps(cards).encode(), rank)
        watch.begin("{} to connect", [peer for peer in range(size) if peer != rank])
        wire = Wire(watch.wait(open_groups), watch, size, signer)
        if size > 1:
            places = [(other.host, other.address) for other in cards]
            wire.share_memory([peer for peer in range(size) if places[peer] == places[rank]])
    except ClusterError:
        raise
    except (RuntimeError, OSError) as error:
        raise ClusterError(f"worker {rank} could not join at {master}: {error}") from error
    return wire, max(card.attempt for card in cards)


def connect_gpus(wire: Wire, gpu: torch.device) -> None:
    """Give the wire NCCL, unless two workers share a GPU, which NCCL refuses."""
    step, name = Step("connecting GPUs"), str(runtime().get_device_properties(gpu).uuid).encode()
    own = [torch.tensor(list(name), dtype=torch.uint8, device="cpu")]
    found = wire.meet(step, dict.fromkeys(wire.others, own), wire.others)
    if len({name, *(bytes(theirs.tolist()) for (theirs,) in found.values())}) < wire.size:
        return
    if os.environ.get(_INTERFACE) == network.loopback_interface():  # NCCL would listen on another.
        os.environ["NCCL_SOCKET_IFNAME"] = os.environ[_INTERFACE]
    with wire.turn(step):
        wire.nccl = Nccl(gpu, wire.watch, wire.others)


@contextlib.contextmanager
def without_preempting() -> Iterator[None]:
    """Threads that are started within do not take a core from another when they wake.

    Gloo's socket thread spins while a link is locked. If it has displaced the thread that holds
    the lock, it spins for a whole time slice, which is longer than most transfers.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _call_roll(
    store: Store, rank: int, size: int, card: Card, missing: list[int]
) -> tuple[Store, list[Card]]:
    """Return a part of the store that no earlier attempt has written to, and everyone's card.

    torchrun keeps its store across restarts, and its count of them differs between hosts. So
    worker 0 names the attempt, and the others follow the name until their own card comes back.
    """
    if rank == 0:
        store.set("outsize/attempt", card.nonce)
    signed, pause = None, 0.001
    while True:
        if store.check(["outsize/attempt"]):
            name = store.get("outsize/attempt").decode()
            part = PrefixStore(f"outsize/{name}", store)
            if signed != name and not part.check(["roll"]):
                part.set(f"card/{rank}", json.dumps(card))
                signed, missing[:] = name, range(size)
            if signed == name:
                missing[:] = [peer for peer in missing if not part.check([f"card/{peer}"])]
            if rank == 0 and not missing:
                cards = part.multi_get([f"card/{peer}" for peer in range(size)])
                part.set("roll", json.dumps([json.loads(found) for found in cards]))
            if signed == name and part.check(["roll"]):
                return part, [Card(*fields) for fields in json.loads(part.get("roll"))]
        time.sleep(pause)
        pause = min(1.2 * pause, TICK)


def _choose_address(rank: int, cards: list[Card]) -> str:
    """Choose where to listen, and have Gloo do the same.

    Gloo would look up the host's name, which often leads to loopback or to the wrong network.
    """
    interfaces, address = network.interfaces(), cards[rank].address
    if chosen := os.environ.get(_INTERFACE, "").partition(",")[0]:
        if chosen not in (names := [name for _, name in socket.if_nameindex()]):
            raise ArgumentError(f"{_INTERFACE} is {chosen!r}, but this host has {names}.")
        return interfaces.get(chosen, address)
    remote = [card.address for card in cards if not network.is_loopback(card.address)]
    if network.is_loopback(address):  # The master's own name may resolve to loopback there.
        address = network.address_towards(remote[0]) if remote else network.LOOPBACK
    for name, found in interfaces.items():
        if found == address:
            os.environ[_INTERFACE] = name
    return address
