"""Tensors from one worker to another."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def send(tensor: Tensor, to: int) -> None:
    dist.send_object_list([(tensor.shape, tensor.dtype)], to)
    if tensor.numel():
        dist.send(tensor.detach().contiguous().view(-1), to)


def recv(source: int) -> Tensor:
    box: list[Any] = [None]
    dist.recv_object_list(box, source)
    tensor = torch.empty(box[0][0], dtype=box[0][1])
    if tensor.numel():
        dist.recv(tensor.view(-1), source)
    return tensor
