"""Train AlexNet on 4 workers, each with 8 batches prefetched, which needs about 7 GiB.

A data reader that keeps its solvers in step by a handshake hangs here before the first step.
The images are generated: stripes, whose colour and direction tell the class, under noise.
With `--gpu`, the workers share GPU 0.
"""

import argparse
import time

import torch
from torch import nn

from outsize import cluster, optim, train
from outsize.feed import Feed

SIDE = 227


def alexnet(classes: int = 1000) -> nn.Module:
    """Krizhevsky, Sutskever and Hinton, 2012, with its two groups: 61 million parameters."""

    def convolution(*args: int, **options: int) -> list[nn.Module]:
        return [nn.Conv2d(*args, **options), nn.ReLU()]

    def connection(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Linear(inputs, outputs), nn.ReLU(), nn.Dropout()]

    model = nn.Sequential(
        *convolution(3, 96, 11, stride=4),
        *(nn.LocalResponseNorm(5), nn.MaxPool2d(3, stride=2)),
        *convolution(96, 256, 5, padding=2, groups=2),
        *(nn.LocalResponseNorm(5), nn.MaxPool2d(3, stride=2)),
        *convolution(256, 384, 3, padding=1),
        *convolution(384, 384, 3, padding=1, groups=2),
        *convolution(384, 256, 3, padding=1, groups=2),
        *(nn.MaxPool2d(3, stride=2), nn.Flatten()),
        *connection(256 * 6 * 6, 4096),
        *connection(4096, 4096),
        nn.Linear(4096, classes),
    )
    # With torch's default, the signal fades through the layers and the first steps learn nothing.
    for layer in model[:-1]:
        if hasattr(layer, "weight"):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
    return model


class Stripes(torch.utils.data.Dataset):
    def __init__(self, count: int) -> None:
        self.count = count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        label = index % 6
        image = torch.randn(3, SIDE, SIDE)  # The feed seeds this for each sample and epoch.
        wave = 3 * torch.sin(torch.arange(SIDE) / 4 + 7 * torch.rand(()))
        image[label % 3] += wave if label < 3 else wave[:, None]
        return image, label


def work(steps: int, device: int | None) -> train.Result:
    torch.manual_seed(cluster.rank())  # for the dropout; all start from worker 0's weights
    model = alexnet()
    # 250 images do not divide into batches of 16, nor do the last 10 among 4 workers.
    feed = Feed(Stripes(250), 16, shuffle=True, prefetch=8, readers=1)
    return train.fit(
        model,
        feed,
        nn.CrossEntropyLoss(),
        optim.SGD(model.parameters(), lr=0.005, momentum=0.9),
        steps=steps,
        clip_norm=5,
        valid=Feed(Stripes(30), 16, seed=1, prefetch=8, readers=1),
        metrics=["accuracy"],
        log_every=4,
        device=device,
    )


def main(steps: int = 24, device: int | None = None) -> train.Result:
    start = time.perf_counter()
    result, *_ = cluster.run(work, steps, device, workers=4)
    print(
        f"{result.steps} steps on 4 workers in {time.perf_counter() - start:.0f} s: "
        f"validation loss {result.metrics['loss']:.2f}, accuracy {result.metrics['accuracy']:.2f}"
    )
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", nargs="?", const=0, type=int, help="the number of a GPU")
    main(device=parser.parse_args().gpu)
