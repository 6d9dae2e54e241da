"""A step in several shares has the gradient that torch gives for all their samples at once."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.data import TensorDataset

from outsize import cluster, optim, train
from outsize.feed import Feed
from outsize.tables import Embedding
from outsize.train.jobs.losses import LOSSES

IDS = torch.arange(27).view(9, 3) % 7
TARGETS = torch.tensor(
    [[-100] * 3] * 2 + [[0, -100, 2]] * 2 + [[1, 2, 1], [2, 0, 0]] * 2 + [[1] * 3]
)
WEIGHTS = torch.tensor([0.2, 1.0, 5.0])


def masked(output, target):
    return functional.mse_loss(output[:, 0][target > 0], target[target > 0].float())


CASES = {
    "ignored": nn.CrossEntropyLoss(),
    "weights": nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.1),
    "function": lambda output, target: functional.nll_loss(
        output.log_softmax(1).mT.flatten(0, 1), target.flatten().clamp(min=0), ignore_index=0
    ),
    "of a job": lambda *pair: LOSSES["cross_entropy"](*pair, weight=WEIGHTS.tolist()),
    "probabilities": lambda output, _: functional.cross_entropy(
        output, torch.full_like(output, 1 / 3), WEIGHTS
    ),
    "masked": masked,
    "scaled": lambda output, target: 2 * functional.cross_entropy(output, target),
    "margin": lambda output, target: functional.multi_margin_loss(
        output.mT[target >= 0], target[target >= 0], weight=WEIGHTS
    ),
    "gaussian": lambda output, target: functional.gaussian_nll_loss(
        output[:, 0][target > 0], target[target > 0].float(), 2.0
    ),
    "ranking": lambda output, target: functional.margin_ranking_loss(
        output[:, 0][target > 0], output[:, 1][target > 0], target[target > 0].sign(), 1.0
    ),
    "batchmean": lambda output, target: functional.kl_div(
        output.mT[target >= 0].log_softmax(1),
        torch.eye(3)[target[target >= 0]],
        reduction="batchmean",
    ),
    "compound": lambda output, target: (
        functional.cross_entropy(output, target, WEIGHTS)
        + masked(output, target).sqrt()
        + output.square().mean()
    ),
    "in the model": lambda output, _: output,
}


class Tagger(nn.Module):
    def __init__(self, table, takes_loss):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.table, self.takes_loss = nn.Linear(4, 3), table, takes_loss

    def forward(self, ids, target):
        output = self.layer(self.table(ids)).mT
        return functional.cross_entropy(output, target) if self.takes_loss else output


def fitted(case, batch_size, accumulate):
    rows = torch.arange(28.0).view(7, 4).sin()
    table = Embedding.from_pretrained(rows, freeze=False, sharded=cluster.size() > 1)
    model, data = Tagger(table, case == "in the model"), TensorDataset(IDS, TARGETS, TARGETS)
    result = train.fit(
        *(model, Feed(data, batch_size), CASES[case], optim.SGD(model.parameters(), 0.5)),
        steps=2,
        accumulate=accumulate,
        valid=Feed(data, 2),
        quiet=True,
    )
    return model.layer.weight.detach(), table.take(torch.arange(7)), result.metrics["loss"]


def assert_as_torch(case, found):
    table = nn.Embedding.from_pretrained(torch.arange(28.0).view(7, 4).sin(), freeze=False)
    model = Tagger(table, case == "in the model")
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for _ in range(2):
        optimizer.zero_grad()
        CASES[case](model(IDS, TARGETS), TARGETS).backward()
        optimizer.step()
    assert_close(found[:2], (model.layer.weight, table.weight), msg=lambda text: f"{case}: {text}")
    assert found[2] == pytest.approx(CASES[case](model(IDS, TARGETS), TARGETS).item()), case


@pytest.mark.parametrize("case", CASES)
def test_accumulating(case):
    assert_as_torch(case, fitted(case, 2, 5))


def test_workers_of_which_one_has_an_empty_share():
    def work():
        return [(case, fitted(case, *split)) for case in CASES for split in ((9, 1), (4, 3))]

    for case, found in cluster.run(work, workers=2)[1]:
        assert_as_torch(case, found)


def test_a_compiled_model_that_takes_its_own_loss_stays_one_graph():
    table = nn.Embedding.from_pretrained(torch.arange(28.0).view(7, 4).sin(), freeze=False)
    model, data = Tagger(table, True), TensorDataset(IDS, TARGETS, TARGETS)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    parts = (compiled, Feed(data, 3), CASES["in the model"], optim.SGD(model.parameters(), 0.5))
    result = train.fit(*parts, steps=2, accumulate=3, valid=Feed(data, 3), quiet=True)
    assert_as_torch("in the model", (model.layer.weight, table.weight, result.metrics["loss"]))


@pytest.mark.filterwarnings("ignore:size_average and reduce")
def test_a_step_that_runs_twice_counts_once_in_a_batch_norm():
    def loss(output, target):
        return 2 * functional.cross_entropy(output, target, size_average=True)

    model, inputs = nn.BatchNorm1d(3), IDS.float()
    feed = Feed(TensorDataset(inputs, TARGETS[:, 0]), 3)
    train.fit(model, feed, loss, optim.SGD(model.parameters(), 0.5), steps=1, accumulate=3)
    twin = nn.BatchNorm1d(3)
    loss(torch.cat([twin(batch) for batch in inputs.split(3)]), TARGETS[:, 0]).backward()
    assert_close(dict(model.named_buffers()), dict(twin.named_buffers()))
    assert_close(model.weight, twin.weight - 0.5 * twin.weight.grad)
