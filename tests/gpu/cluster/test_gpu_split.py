import copy

import torch
from torch import nn

from outsize import cluster


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(4, 4), nn.Dropout())
        self.second = nn.Sequential(nn.Linear(4, 4), nn.Dropout())
        self.second[0].weight = self.first[0].weight

    def forward(self, x):
        a = self.first(x)
        b = self.second(a)
        return a + b * torch.arange(4, device=b.device)


def test_a_split_model_on_gpus_gives_what_one_process_does(gpu, gpu_count):
    def work():
        device = cluster.device() if gpu_count > 1 else gpu
        torch.manual_seed(0)
        whole, x = Net(), torch.randn(64, 4).to(device)
        part = cluster.split(copy.deepcopy(whole), {"first": 0, "second": 1}).to(device)
        whole.to(device)
        torch.manual_seed(1)
        (expected := whole(x)).square().sum().backward()
        torch.manual_seed(1 + cluster.rank())
        (found := part(x)).square().sum().backward()
        torch.testing.assert_close(found, expected)
        norm = nn.utils.clip_grad_norm_(whole.parameters(), 1.0)
        torch.testing.assert_close(cluster.clip_grad_norm_(part, 1.0), norm.cpu())
        for name, parameter in part.named_parameters():
            torch.testing.assert_close(parameter.grad, whole.get_parameter(name).grad)
        return len(cluster.gather_state(part))

    assert cluster.run(work, gpus="0,1" if gpu_count > 1 else None) == [4, 0]
