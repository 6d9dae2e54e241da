import pickle

import pytest
import safetensors.torch
import torch
from torch import nn

from outsize import bundles, train
from outsize.errors import ArgumentError
from outsize.tables import Embedding
from outsize.train.jobs.weights import load_weights

KEYS = torch.tensor([5, -7, 2**62, 0, 11])


def network(outputs=3):
    return nn.Sequential(Embedding(None, 16), nn.BatchNorm1d(16), nn.Linear(16, outputs))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A model, and a folder that holds it in every form."""
    folder, model = tmp_path_factory.mktemp("weights"), network()
    model(KEYS)
    state = model.eval().state_dict()
    torch.save(state, folder / "plain.pt")
    wrapped = {"epoch": 3, "state_dict": {f"module.{name}": state[name] for name in state}}
    torch.save(wrapped, folder / "ddp.pth")
    safetensors.torch.save_file(state, folder / "model.safetensors")
    train.save(folder / "run/snapshots", model=model)
    bundles.save(model, (KEYS,), folder / "bundle")
    return model, folder


@pytest.mark.parametrize(
    "name", ["plain.pt", "ddp.pth", "model.safetensors", "run", "run/snapshots/1", "bundle"]
)
def test_every_form_loads_whole_or_as_far_as_it_fits(saved, name):
    model, folder = saved
    same, wider = network().eval(), network(4).eval()
    load_weights(same, folder / name, strict=True)
    assert torch.equal(same(KEYS), model(KEYS))

    with pytest.raises(ArgumentError, match=r"does not fit.*2\.weight"):
        load_weights(wider, folder / name, strict=True)
    assert wider[0].row_count == 0
    load_weights(wider, folder / name, strict=False)
    assert torch.equal(wider[:2](KEYS), model[:2](KEYS))


def test_what_holds_no_fitting_weights_is_refused(saved, tmp_path):
    torch.save(nn.Linear(1, 1), tmp_path / "pickled")
    (tmp_path / "text").write_text("hello")
    (tmp_path / "cut").write_bytes((saved[1] / "plain.pt").read_bytes()[:999])
    for name in ("pickled", "text", "cut"):
        with pytest.raises(ArgumentError, match="neither safetensors nor a state_dict"):
            load_weights(network(), tmp_path / name, strict=True)
    with pytest.raises(ArgumentError, match="neither a saved model nor a snapshot"):
        load_weights(network(), tmp_path, strict=True)
    with pytest.raises(ArgumentError, match='"weight" is missing'):
        load_weights(nn.Linear(1, 1), saved[1] / "plain.pt", strict=False)


def test_the_old_file_format_loads_where_torch_reads_it_safely(tmp_path):
    model, same, path = nn.Linear(2, 2), nn.Linear(2, 2), tmp_path / "old.pth"
    torch.save(model.state_dict(), path, _use_new_zipfile_serialization=False)
    try:
        torch.load(path, weights_only=True)
    except pickle.UnpicklingError:  # as in torch 2.16
        with pytest.raises(ArgumentError, match=r"before torch 1\.6.*write it anew"):
            load_weights(same, path, strict=True)
    else:
        load_weights(same, path, strict=True)
        assert torch.equal(same.weight, model.weight)
