"""The device's backend for torch.distributed: Gloo, held to NCCL's rules.

It takes only contiguous tensors on the GPU that it has connected, works on a stream of its own,
and makes the host wait only if `wait` is given a timeout.
"""

import torch
import torch.distributed as dist

from simulated_gpu import memory, streams

REDUCIBLE = {torch.uint8, torch.int8, torch.int32, torch.int64}


class Work:
    def __init__(self, work, event):
        self.work, self.event = work, event

    def is_completed(self):
        return self.event.query()

    def wait(self, timeout=None):
        self.work.wait(*filter(None, [timeout]))
        self.event.wait()
        if timeout:
            self.event.synchronize()


class Group(dist.ProcessGroup):
    supports_splitting = True

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.arguments, self.stream = (store, rank, size, timeout), None

    def _get_backend(self, device):
        return self

    def _set_group_name(self, name):
        self.group_name = name

    def _set_group_desc(self, description):
        self.group_desc = description

    group_name = group_desc = None

    def eager_connect_single_device(self, device):
        self.gloo, self.stream = dist.ProcessGroupGloo(*self.arguments), streams.Stream(device)

    def send(self, tensors, peer, tag):
        return self.queue(tensors, False, lambda views: self.gloo.send(views, peer, 0))

    def recv(self, tensors, peer, tag):
        return self.queue(tensors, True, lambda views: self.gloo.recv(views, peer, 0))

    def allreduce(self, tensors, options):
        if not tensors[0].is_floating_point() and tensors[0].dtype not in REDUCIBLE:
            raise TypeError(f"{tensors[0].dtype} is not supported for NCCL process group")
        return self.queue(tensors, True, lambda views: self.gloo.allreduce(views, options))

    def abort(self):
        self.stream = None

    def shutdown(self):
        self.abort()

    def queue(self, tensors, written, start):
        (tensor,) = tensors
        if self.stream is None:
            raise RuntimeError("NCCL communicator was aborted, or never connected")
        if tensor.device != self.stream.device or not tensor.is_contiguous():
            raise ValueError(f"Tensors must be contiguous and on {self.stream.device}")
        self.stream.wait_stream(streams.current_stream(tensor.device))
        self.stream.tick()
        memory.use(tensor, self.stream, written, "NCCL")
        return Work(start([memory.host_view(tensor)]), self.stream.record_event())


def register():
    dist.Backend.register_backend("simccl", Group, devices=["sim"])
