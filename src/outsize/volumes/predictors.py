"""Run a network on one patch in a budget: tiled where it can be, and otherwise as it is."""

import contextlib
import copy
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from outsize.devices import state
from outsize.devices.choice import HOST, is_gpu, runtime
from outsize.errors import ArgumentError, OutOfMemoryError, OutsizeError, UnsupportedError
from outsize.kernels.ahead import peak_bytes
from outsize.modes import on_threads
from outsize.torch_private import pytree
from outsize.volumes import direct
from outsize.volumes.buffers import Buffers, allocate, resident_bytes
from outsize.volumes.jobs import Job, check_budget, input_dtype, threads_within
from outsize.volumes.placement import device_of
from outsize.volumes.precision import Precision, is_lowered
from outsize.volumes.processing import main_scores
from outsize.volumes.programs import Onnx

_FIRST_PAUSE, _LONGEST_PAUSE = 0.002, 0.1  # seconds. Each look stalls one of torch's threads.


class OnSlice(nn.Module):
    """A 2-D model, for patches that are one slice deep."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Any) -> Any:
        flat = (x[:, :, 0] if isinstance(x, Tensor) and x.ndim == 5 else x for x in inputs)
        return pytree.tree_map_only(
            Tensor, lambda y: y[:, :, None] if y.ndim == 4 else y, self.model(*flat)
        )


class Needs(NamedTuple):
    memory: int
    device_memory: int = 0
    disk: int = 0


class Predictor(Protocol):
    results: Sequence[Any]
    """Each has the `shape` and `dtype` of one result for a patch."""
    assemble: Callable[[Sequence[Any]], Any]
    """Arrange one thing for each result as the model arranges its results."""
    way: str

    def needs(self, memory: int) -> Needs:
        """Get ready to run in `memory`. If that is too little, return the least that would do."""

    def running(self) -> contextlib.AbstractContextManager[None]:
        """Calls go inside this, which may keep their memory from one to the next."""

    def __call__(self) -> Sequence[Tensor]:
        """The results for what the inputs hold now, on the host. The next call overwrites them."""


def choose_predictor(
    model: nn.Module,
    inputs: Sequence[Any],
    device: torch.device,
    memory: int,
    device_memory: int | None,
    scratch: Path,
    argmax: bool,
    precision: Precision,
) -> Predictor:
    """The caller fills `inputs` for each patch. With `argmax`, the main result is the only one."""
    rank = max(one.ndim for one in inputs if isinstance(one, Tensor))
    network = MainScores(model, rank) if argmax else model
    try:
        # Whole tensors would be computed on the host. Torch runs such a patch on the device.
        job = Job(network, inputs, {}, device, precision=precision, sharded=False, may_gather=False)
    except Exception:  # Whatever is really wrong, the model itself says it below.
        job = None
    if job is None:
        return _Eager(
            model, inputs, device, memory, device_memory, rank if argmax else None, precision
        )
    return _Tiled(job, device_memory, scratch)


class MainScores(nn.Module):
    def __init__(self, model: nn.Module, rank: int) -> None:
        super().__init__()
        self.model, self._rank = model, rank

    def forward(self, *inputs: Any) -> Tensor:
        return main_scores(self.model(*inputs), self._rank)


class _Tiled:
    way = "tiled"

    def __init__(self, job: Job, device_memory: int | None, scratch: Path) -> None:
        self._job, self._device_memory, self._scratch = job, device_memory, scratch
        self.results: Sequence[Any] = job.graph.outputs
        self.assemble = job.assemble
        self._places = {v: allocate(v.shape, v.dtype, HOST) for v in job.graph.outputs}
        for value in job.graph.outputs:
            turn = job.graph.voxel_map(value)[:-1, :-1] if value.volume else None
            if turn is not None and not (turn.diagonal() > 0).all():
                raise UnsupportedError(
                    "the model flips or permutes its input's axes, so its patches would not fit "
                    "together. Turn the result back inside the model."
                )

    def needs(self, memory: int) -> Needs:
        job = self._job
        try:
            job.prepare(max(memory, 1), self._device_memory, self._scratch, self._places)
        except OutOfMemoryError:
            if job.memory <= memory:  # Then it is the GPU's.
                raise
            return Needs(job.least_memory())
        return Needs(job.memory, job.device_memory, job.disk)

    def running(self) -> contextlib.AbstractContextManager[None]:
        self._run = self._job.start(None)
        return self._run.working()

    def __call__(self) -> Sequence[Tensor]:
        self._run.fill(self._places)
        return [*self._places.values()]


class _Eager:
    """Nothing tells ahead what such a network takes, so the first patch is watched."""

    way = "as it is"

    def __init__(
        self,
        model: nn.Module,
        inputs: Sequence[Any],
        device: torch.device,
        memory: int,
        device_memory: int | None,
        main_rank: int | None,
        precision: Precision,
    ) -> None:
        if isinstance(model, Onnx) and is_gpu(device):
            raise UnsupportedError("an ONNX model runs where its session's providers say.")
        tensors = [*model.parameters(), *model.buffers()]
        if tensors and device_of(tensors) != device:
            model = copy.deepcopy(model).to(device)
        self._model, self._device, self._main_rank = model, device, main_rank
        self._threads, self._inputs = threads_within(memory), inputs
        self._tensors = [one for one in inputs if isinstance(one, Tensor)]
        self._is_lowered = is_lowered(precision, device) and input_dtype(model) == torch.float32
        with _watching(device) as peak, _naming(self._tensors):
            leaves, structure = pytree.tree_flatten(self._run())
        # Malloc's heap fragments, and the watch may have missed the top.
        self._needs = Needs(peak[0] + peak[0] // 8, peak[1])
        if device_memory is not None:
            check_budget("GPU memory", peak[1], device_memory)
        self._buffers = Buffers(self._needs.memory)
        self.results: Sequence[Any] = [
            one.as_subclass(Tensor).to(HOST, copy=True) for one in leaves if isinstance(one, Tensor)
        ]
        others = {at: one for at, one in enumerate(leaves) if not isinstance(one, Tensor)}
        self._first: Sequence[Any] | None = [one.clone() for one in self._tensors]

        def assemble(results: Sequence[Any]) -> Any:
            given = iter(results)
            places = range(structure.num_leaves)
            filled = [others[at] if at in others else next(given) for at in places]
            return pytree.tree_unflatten(filled, structure)

        self.assemble: Callable[[Sequence[Any]], Any] = assemble

    def needs(self, memory: int) -> Needs:
        return self._needs

    def running(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def __call__(self) -> Sequence[Tensor]:
        first, self._first = self._first, None
        if first is not None and all(map(torch.equal, first, self._tensors)):
            return self.results
        with self._buffers.open():
            leaves = pytree.tree_leaves(self._run())
            found = [one for one in leaves if isinstance(one, Tensor)]
            if (shapes := [[*one.shape] for one in found]) != [[*r.shape] for r in self.results]:
                raise UnsupportedError(f"the shapes of the model's results vary, as to {shapes}.")
            for place, result in zip(self.results, found, strict=True):
                place.copy_(result)
            del leaves, found, result
        return self.results

    def _run(self) -> Any:
        with (
            on_threads(self._threads),
            state.exact_float32(),
            torch.autocast(HOST.type, torch.bfloat16)
            if self._is_lowered
            else torch.autocast(self._device.type, enabled=False),
            contextlib.nullcontext() if is_gpu(self._device) else direct.Preferred(),
        ):
            # Copies, since a network may work in place.
            moved = pytree.tree_map_only(
                Tensor, lambda x: x.to(self._device, copy=True), self._inputs
            )
            result = self._model(*moved)
        if self._is_lowered:
            result = pytree.tree_map_only(
                Tensor, lambda y: y.float() if y.dtype == torch.bfloat16 else y, result
            )
        return result if self._main_rank is None else main_scores(result, self._main_rank)


@contextlib.contextmanager
def _naming(patches: Sequence[Tensor]) -> Iterator[None]:
    try:
        yield
    except (OutsizeError, torch.OutOfMemoryError):
        raise
    except (RuntimeError, ValueError, AssertionError) as error:
        shapes = " and ".join(str([*patch.shape]) for patch in patches)
        lines = str(error).strip().splitlines() or [type(error).__name__]
        cause = lines[-1 if "TorchScript" in lines[0] else 0]  # Its traceback comes first.
        raise ArgumentError(
            f"the model fails on a patch of {shapes}: {cause.rstrip('.')}. Give it the channels "
            "and the size of patch that it learnt on."
        ) from error


@contextlib.contextmanager
def _watching(device: torch.device) -> Iterator[list[int]]:
    """Afterwards the list holds the most that was added to the resident size, and on the GPU."""
    peak, done = [0, 0], threading.Event()
    if is_gpu(device):
        runtime().reset_peak_memory_stats(device)
        allocated = runtime().memory_allocated(device)
    start, record = resident_bytes(), peak_bytes()

    def watch() -> None:
        pause = _FIRST_PAUSE
        # The first use of a GPU loads its libraries, which no budget includes.
        while not is_gpu(device) and not done.wait(pause):
            pause = min(pause * 1.1, _LONGEST_PAUSE)
            peak[0] = max(peak[0], resident_bytes() - start)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield peak
    finally:
        done.set()
        watcher.join()
    if is_gpu(device):
        peak[1] = runtime().max_memory_allocated(device) - allocated
    elif peak_bytes() > record:  # The system's own figure is exact, but only for a new record.
        peak[0] = peak_bytes() - start
