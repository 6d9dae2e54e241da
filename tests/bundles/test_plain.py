"""Graphs that are read straight from their JSON, against torch's reading of them."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn, tensor
from torch.testing import assert_close

from outsize import bundles
from outsize.bundles.bundle import load_quickly
from outsize.bundles.plain import PlainProgram
from outsize.errors import ArgumentError, BundleError
from outsize.tables import Embedding, EmbeddingBag

TRAINED = Path(__file__).parents[1] / "fixtures/0.1.0/trained"


class Varied(nn.Module):
    def __init__(self):
        super().__init__()
        self.keyed, self.numbered = EmbeddingBag(None, 4), Embedding(9, 4)
        self.torchs, self.top = nn.EmbeddingBag(9, 4), nn.Linear(4, 4)
        self.constant = torch.randn(4)
        self.register_buffer("shift", torch.randn(4), persistent=False)
        self.keyed.add(torch.arange(5), torch.randn(5, 4))

    def forward(self, x, *rest):
        ids, offsets = rest
        y = self.keyed(ids, offsets) + self.torchs(ids, offsets) + self.constant - self.shift
        y = torch.add(self.top(y), x.clamp(-torch.inf, 0.5), alpha=2).double()
        best, places = y.max(1)
        ones = torch.ones(2 * x.shape[0], dtype=torch.int32)
        return {"y": [y[:, [3, 0]], best], "rows": self.numbered(ids), "more": (places, ones)}


def inputs(rows):
    return torch.randn(rows, 4), torch.randint(9, (3 * rows,)), 3 * torch.arange(rows)


@pytest.fixture(scope="module")
def varied(tmp_path_factory):
    return bundles.save(Varied(), inputs(2), tmp_path_factory.mktemp("varied"))


def test_the_answers_have_the_same_bits_and_torch_reads_nothing(varied, monkeypatch):
    whole = bundles.load(varied)
    monkeypatch.delattr(torch.export, "load")
    quick = load_quickly(varied)
    for given in map(inputs, (1, 2, 33)):
        assert_close(quick(*given), whole(*given), rtol=0, atol=0)


def test_what_does_not_fit_is_refused_as_ever(varied):
    quick, (x, ids, offsets) = load_quickly(varied), inputs(3)
    for given, words in [
        ((x[:2], ids, offsets), "was not exported for"),
        ((x[:, :1].clone(), ids, offsets), r"float32 \[3, 1\]"),
        ((x.double(), ids, offsets), "float64"),
        ((x, ids), "not laid out"),
        ((x, ids, offsets.flip(0)), "offsets"),
    ]:
        with pytest.raises(ArgumentError, match=words):
            quick(*given)
    assert_close(quick(x, ids.int(), offsets), quick(x, ids, offsets))


@pytest.mark.parametrize("reason", ["bounds", "a strided weight"])
def test_torch_reads_a_graph_that_is_not_plain(reason, tmp_path):
    model, x = nn.Linear(3, 2), torch.randn(4, 3)
    shapes = [{0: torch.export.Dim("rows", max=8)}] if reason == "bounds" else None
    if not shapes:
        model.weight = nn.Parameter(torch.randn(3, 2).T)
    bundle = load_quickly(bundles.save(model, (x,), tmp_path, dynamic_shapes=shapes))
    assert not isinstance(bundle.program, PlainProgram)
    assert_close(bundle(x), model(x))


def test_a_damaged_graph_is_refused(varied, tmp_path):
    for path in (path for path in varied.rglob("*") if path.is_file()):
        (copy := tmp_path / path.relative_to(varied)).parent.mkdir(exist_ok=True)
        copy.write_bytes(path.read_bytes().replace(b"aten.add.", b"aten.sub."))
    with pytest.raises(BundleError, match=r"graph\.pt2"):
        load_quickly(tmp_path)


def test_an_earlier_releases_model_answers_without_torchs_compiler():
    program = """if True:
        import sys
        from outsize.bundles.bundle import load_quickly
        bundle = load_quickly(sys.argv[1])
        encoded = bundle.encoding.encode(dict.fromkeys(bundle.encoding.inputs, [1]))
        print(bundle(*encoded.values())["prediction"].item())
        assert not {"torch._dynamo", "sympy"} & sys.modules.keys()
    """
    found = subprocess.check_output([sys.executable, "-c", program, TRAINED], timeout=120)
    bundle = bundles.load(TRAINED)
    encoded = bundle.encoding.encode({name: [1] for name in bundle.encoding.inputs})
    assert tensor(float(found)) == bundle(*encoded.values())["prediction"]
