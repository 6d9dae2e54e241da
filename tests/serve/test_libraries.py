"""A model's process has not imported the classes and operators that the tests define."""

import base64
import dataclasses
import json
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.export import Dim

from outsize import bundles
from outsize.errors import ArgumentError
from outsize.torch_private import pytree


@dataclasses.dataclass
class Scores:
    logits: torch.Tensor
    loss: torch.Tensor | None = None


class Jagged:
    """As TorchRec's: what it saves of itself does not name its tensors."""

    def __init__(self, values, weights):
        self.values, self.weights = values, weights


torch.export.register_dataclass(Scores, serialized_type_name="library.Scores")
pytree.register_pytree_node(
    Jagged,
    lambda jagged: ([jagged.values, jagged.weights], ["user", "item"]),
    lambda tensors, _: Jagged(*tensors),
    serialized_type_name="library.Jagged",
    flatten_with_keys_fn=lambda jagged: (
        [(pytree.GetAttrKey(name), tensor) for name, tensor in vars(jagged).items()],
        ["user", "item"],
    ),
)


def test_classes_keywords_and_operators_need_no_library(tmp_path, start_server):
    @torch.library.custom_op("library::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    twice.register_fake(torch.empty_like)

    class Model(nn.Module):
        def forward(self, unused=None, *, jagged, **more):
            return Scores(twice(jagged.values) * jagged.weights + more["shift"] * more["gain"])

    example = {"shift": torch.ones(1), "jagged": Jagged(torch.ones(1), torch.ones(1)), "gain": 10}
    with torch.serialization.safe_globals([Jagged]):
        bundle = bundles.load(bundles.save(Model(), example, tmp_path))
    assert bundle(**example) == Scores(torch.tensor([12.0]))
    with zipfile.ZipFile(bundle.path / "graph.pt2") as archive:
        [name] = [name for name in archive.namelist() if name.endswith("outsize.json")]
        operator = json.loads(archive.read(name))["operators"]["library::twice"]
    assert bytes(Path(__file__).parent) not in base64.b64decode(operator["function"])
    server = start_server({"m": tmp_path})
    row = {"jagged.values": 3, "jagged.weights": 5, "shift": 1}
    assert server.json("m:predict", {"instances": [row] * 3}) == (200, {"predictions": [40] * 3})
    assert server.json("/v2/models/m")[1]["outputs"][0]["name"] == "logits"
    uneven = {"jagged.values": [1, 2], "jagged.weights": [1, 2], "shift": [1, 2, 3]}
    assert server.json("m:predict", {"inputs": uneven})[0] == 400


def test_a_plain_pt2_names_the_fields_of_a_dataclass(tmp_path, start_server):
    class Model(nn.Module):
        def forward(self, given):
            return Scores(given.logits + 1, given.logits.sum())

    (tmp_path / "1").mkdir()
    torch.export.save(torch.export.export(Model(), (Scores(torch.ones(2)),)), tmp_path / "1/a.pt2")
    reply = start_server({"m": tmp_path}).json("m:predict", {"inputs": {"given.logits": [1, 2]}})
    assert reply == (200, {"outputs": {"logits": [2, 3], "loss": 3}})


@pytest.mark.big
def test_an_unwrapped_hugging_face_model_is_saved_from_keywords(tmp_path, start_server):
    import transformers

    torch.manual_seed(0)
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=20)
    model = transformers.GPT2LMHeadModel(config).eval()
    tokens = {"input_ids": torch.tensor([[1, 2, 3]]), "attention_mask": torch.ones(1, 3).long()}
    free = dict.fromkeys(tokens, (Dim.AUTO, Dim.AUTO))
    with pytest.raises(ArgumentError, match="dynamic_shapes names ids"):
        bundles.save(model, tokens, tmp_path, dynamic_shapes={"ids": None})
    with pytest.raises(Exception, match='"use_cache": False'):
        bundles.save(model, tokens, tmp_path)
    bundles.save(model, tokens | {"use_cache": False}, tmp_path, dynamic_shapes=free)
    asked = {"input_ids": [[4, 5, 6, 7, 0]] * 2, "attention_mask": [[1, 1, 1, 1, 0]] * 2}
    _, reply = start_server({"m": tmp_path}).json("m:predict", {"inputs": asked})
    wanted = model(**{name: torch.tensor(rows) for name, rows in asked.items()}).logits
    torch.testing.assert_close(torch.tensor(reply["outputs"]), wanted)
