import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from outsize import cluster, optim, train
from outsize.devices.state import exact_float32
from outsize.errors import ArgumentError
from outsize.feed import Feed
from outsize.tables import Embedding


class Net(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.table, self.norm = Embedding(None, 4, seed=0), nn.BatchNorm1d(4, affine=False)
        self.layers = nn.Sequential(
            nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), nn.Dropout(dropout), nn.Linear(6, 3)
        )

    def forward(self, x, ids):
        return self.layers(self.norm(x + self.table(ids)))


def fit(dropout=0.0, epochs=2, **options):
    """The last batch of the validation has one sample, so a second worker gets none."""
    torch.manual_seed(0)
    x, model = torch.randn(25, 4), Net(dropout)
    data = TensorDataset(x, torch.arange(25) % 5, x[:, :3].argmax(1))
    with exact_float32():
        result = train.fit(
            model,
            feed := Feed(data, 8, shuffle=True, drop_last=True),
            nn.CrossEntropyLoss(torch.ones(3)),
            [
                optim.SGD(model.table.parameters(), 0.1),
                torch.optim.Adagrad(model.layers.parameters()),
            ],
            epochs=epochs,
            clip_norm=1.0,
            valid=Feed(data, 8),
            metrics=["accuracy", "top5"],
            quiet=True,
            **options,
        )
    assert feed.device is None
    state = {name: value.cpu() for name, value in model.layers.state_dict().items()}
    state["rows"] = model.table.take(torch.arange(5)).cpu()
    return model.layers[0].weight.device, (state, dict(result.metrics))


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.first
def test_a_gpu_trains_the_model_that_the_cpu_does(gpu):
    device, found = fit(device=gpu)
    assert device == gpu
    assert_close(found, fit()[1])


def test_workers_on_gpus_train_the_model_that_one_process_does(gpu, gpu_count):
    def work():
        device, found = fit() if gpu_count > 1 else fit(device=gpu)
        return device.index, found

    (first, one), (second, two) = cluster.run(work, gpus="0,1" if gpu_count > 1 else None)
    assert (first, second) == (0, min(gpu_count - 1, 1))
    torch.testing.assert_close(one, two, rtol=0, atol=0)
    assert_close(one, fit()[1])


def test_workers_on_gpus_train_tables_of_every_kind_together(gpu, gpu_count):
    def work(**options):
        torch.manual_seed(0)
        kinds = ({}, {"host": True}, {"sharded": True, "seed": 1})
        model = nn.ModuleList([*(Embedding(10, 2, **kind) for kind in kinds), nn.Embedding(10, 2)])
        data = TensorDataset(torch.arange(7) % 5, torch.randn(7, 2))
        result = train.fit(
            *(model, Feed(data, 6), nn.MSELoss()),  # The second batch leaves a worker without.
            optim.Adagrad(model.parameters(), 0.1, initial_accumulator_value=0.1),
            forward=lambda model, batch: (sum(table(batch[0]) for table in model), batch[1]),
            epochs=1,
            clip_norm=0.5,
            valid=Feed(data, 7),
            quiet=True,
            **options,
        )
        return result.metrics["loss"], [table.weight.is_cpu for table in model]

    expected = (pytest.approx(work()[0], 1e-5), [False, True, True, False])
    if gpu_count > 1:
        assert cluster.run(work, gpus="0,1") == [expected] * 2
    else:
        assert cluster.run(lambda: work(device=gpu)) == [expected] * 2


def test_a_run_resumes_on_a_gpu_with_its_dropout_masks(gpu, tmp_path):
    fit(0.5, 1, device=gpu, folder=tmp_path)
    assert_close(fit(0.5, device=gpu, folder=tmp_path, resume=True)[1], fit(0.5, device=gpu)[1])


def test_a_run_resumes_between_the_cpu_and_a_gpu(gpu, tmp_path):
    for epochs, device in enumerate(("cpu", gpu, "cpu"), 1):
        _, found = fit(epochs=epochs, device=device, folder=tmp_path, resume=True)
    assert_close(found, fit(epochs=3)[1])


def test_bfloat16_computes_in_it_and_keeps_float32_weights(gpu):
    def work():
        dtypes = set()

        def forward(model, batch):
            dtypes.add((output := model(*batch[:2])).dtype)
            return output, batch[2]

        _, (state, metrics) = fit(device=gpu, precision="bfloat16", forward=forward)
        return dtypes, state["0.weight"].dtype, metrics["loss"]

    expected = ({torch.bfloat16}, torch.float32, pytest.approx(fit()[1][1]["loss"], rel=0.03))
    assert cluster.run(work) == [expected] * 2


def test_a_feed_with_a_device_of_its_own_keeps_it(gpu):
    def forward(model, batch):
        assert batch[0].is_cpu
        return model(batch[0].to(gpu)), batch[0]

    def loss(output, target):
        return (output - target.to(gpu)).square().mean()

    model, data = nn.Linear(1, 1).to(gpu), TensorDataset(torch.tensor([[0.0], [1.0]]))
    feed, valid = (Feed(data, 2, device="cpu") for _ in range(2))
    optimizer = optim.SGD(model.parameters(), 0.5)
    options = {"valid": valid, "metrics": ["rmse", "auc", "accuracy"], "quiet": True}
    result = train.fit(model, feed, loss, optimizer, epochs=30, forward=forward, **options)
    assert result.metrics["rmse"] < 0.01
    assert result.metrics["auc"] == 1


def test_a_gpu_that_does_not_exist_is_refused(gpu_count):
    with pytest.raises(ArgumentError, match=f"GPU {gpu_count} does not exist"):
        fit(device=gpu_count)
