"""`torch.save(model)` stores the modules of classes by name, so those may never move."""

import io

import torch

from outsize import optim
from outsize.tables import Embedding, EmbeddingBagCollection


def test_a_pickled_model_names_only_the_classes_that_every_release_has_named():
    single, bags = Embedding(5, 2), EmbeddingBagCollection({"user": (5, 2)})
    weights, ids = [single.weight, *bags.parameters()], torch.tensor([1, 3])
    optimizers = [getattr(optim, name)(weights) for name in optim.__all__]
    (single(ids) + bags({"user": ids})["user"]).sum().backward()
    for optimizer in optimizers:
        optimizer.step()
    torch.save((single, bags, optimizers), file := io.BytesIO())
    names = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(file.getvalue()))
    assert {name for name in names if name.startswith("outsize")} == {
        "outsize.optim.adagrad.Adagrad",
        "outsize.optim.adagrad.RowwiseAdagrad",
        "outsize.optim.adam.Adam",
        "outsize.optim.adam.AdamW",
        "outsize.optim.sgd.SGD",
        "outsize.tables.collection.EmbeddingBagCollection",
        "outsize.tables.modules.Embedding",
        "outsize.tables.modules.EmbeddingBag",
        "outsize.tables.request.Settings",
    }
    loaded, *_ = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert torch.equal(loaded(ids), single(ids))
