"""What `sitecustomize` does to each module, just after its import."""


def register(torch):
    from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

    from simulated_gpu import memory, nccl, operators, runtime, sparse

    _setup_privateuseone_for_python_backend("sim", runtime)
    operators.register()
    sparse.register()
    nccl.register()
    clone, to = torch.UntypedStorage.clone, torch.UntypedStorage.to

    def move_storage(storage, *, device, non_blocking=False):
        """torch has no allocator for a device written in Python."""
        if torch.device(device).type != "sim":
            return to(storage, device=device, non_blocking=non_blocking)
        whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        return whole.to(device, copy=True).untyped_storage()

    torch.UntypedStorage.to = move_storage
    torch.UntypedStorage.clone = lambda storage: (
        storage.to(device=storage.device) if storage.device.type == "sim" else clone(storage)
    )
    torch.Tensor.record_stream = lambda tensor, stream: memory.block_of(tensor).recorded.add(stream)
    torch.Tensor.is_pinned = memory.is_pinned


def stand_in_for_cuda(choice):
    choice.KIND = "sim"


def stand_in_for_pinning(transfers):
    import torch

    from simulated_gpu import memory

    def pinned(shape, strides, dtype):
        memory.start()
        return memory.pin(torch.empty_strided(shape, strides, dtype=dtype, device="cpu"))

    transfers._pinned = pinned


def stand_in_for_the_driver(triton):
    from types import SimpleNamespace

    from simulated_gpu import streams

    triton.runtime.driver.set_active(SimpleNamespace(get_current_stream=streams.current_stream))


def share_memory_with_interpreter(interpreter):
    """Triton's interpreter would copy its arguments, and so miss what is passed by address."""
    import torch
    from torch.utils._pytree import tree_map_only

    from simulated_gpu import memory, streams

    def on_host(tensor):
        if tensor.is_cpu:
            return tensor
        if tensor.device.index != streams.current.device:
            raise RuntimeError(f"a kernel on GPU {streams.current.device} got {tensor.device}")
        memory.use(tensor, streams.current_stream(), True, "a Triton kernel")
        return memory.host_view(tensor)

    def arguments(executor, args, kwargs):
        streams.current_stream().tick()
        return tree_map_only(torch.Tensor, on_host, (list(args), kwargs))

    interpreter.GridExecutor._init_args_hst = arguments
    interpreter.GridExecutor._restore_args_dev = lambda *_: None
