import copy

import pytest
import torch

from outsize import optim
from outsize.errors import OutsizeError, UnsupportedError
from outsize.feed.scratch import ScratchFile
from outsize.tables import Embedding
from outsize.train.kept_weights import KeptWeights
from outsize.train.loop import Learner, Outcome, Validation, run_epochs
from outsize.train.progress import Progress

BATCH = {"keys": torch.tensor([2**62, -5, 7])}


@pytest.fixture
def scratch(tmp_path):
    with ScratchFile(tmp_path) as file:
        yield file


@pytest.fixture
def learner():
    model = torch.nn.Sequential(Embedding(None, 16), torch.nn.Linear(16, 1))
    optimizer = optim.RowwiseAdagrad(model.parameters(), lr=0.1)
    return Learner(model, lambda batch, _: model(batch["keys"]).square().sum(), [optimizer])


@pytest.mark.parametrize(("limit", "epochs", "kept"), [(9, 4, 2), (3, 3, 2), (2, 2, 2)])
def test_the_best_epochs_weights_are_left_in_the_model(learner, scratch, limit, epochs, kept):
    losses, states = iter([0.9, 0.5, 0.6, 0.7, 0.1]), []

    def measure():
        assert not learner.model.training
        states.append(copy.deepcopy(learner.model.state_dict()))
        return {"loss": next(losses)}

    validation = Validation(measure, "loss", KeptWeights(learner.model, scratch))
    outcome = run_epochs(learner, lambda _: [BATCH], limit, validation, Progress())
    assert outcome == Outcome(epochs, kept, {"loss": 0.5})
    assert not torch.equal(states[0]["0.weight"], states[1]["0.weight"])
    torch.testing.assert_close(learner.model.state_dict(), states[kept - 1], rtol=0, atol=0)


def test_weights_are_not_restored_into_a_table_that_has_grown(learner, scratch):
    kept = KeptWeights(learner.model, scratch)
    kept.keep()
    learner.learn([BATCH], 1)
    with pytest.raises(UnsupportedError, match="changed its shape"):
        kept.restore()


def test_divergence_is_an_error(learner):
    learner.model[1].bias.data.fill_(torch.nan)
    with pytest.raises(OutsizeError, match="diverged in epoch 1"):
        run_epochs(learner, lambda _: [BATCH], 3, None, Progress())
