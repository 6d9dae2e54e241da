"""Which inputs are lists, and in what form, is read from the graph."""

import pytest
import torch
from torch import nn
from torch.export import Dim

from outsize import bundles
from outsize.bundles.manifest import read_manifest
from outsize.bundles.ragged import find_ragged
from outsize.bundles.signature import Ragged
from outsize.tables import EmbeddingBag

IDS, LENGTHS = torch.tensor([1, 2, 3, 4, 5]), torch.tensor([2, 0, 3])
STARTS, ENDS, BOUNDS = torch.tensor([0, 2, 2]), torch.tensor([2, 2, 5]), torch.tensor([0, 2, 2, 5])


class Model(nn.Module):
    def __init__(self, function, closed=False):
        super().__init__()
        self.function = function
        self.bag = nn.EmbeddingBag(10, 2, mode="sum", include_last_offset=closed)

    def forward(self, ids, other):
        return self.function(self.bag, ids, other)


def without_gradients(bag, ids, other):
    with torch.no_grad():
        return bag(ids, other.long())


@pytest.mark.parametrize(
    ("function", "closed", "other", "form"),
    [
        (lambda bag, ids, x: bag(ids % 10, x), True, BOUNDS, "bounds"),
        (lambda bag, ids, x: bag(ids, x[:-1]), False, BOUNDS, "bounds"),
        (without_gradients, False, STARTS.int(), "starts"),
        (lambda bag, ids, x: bag(ids, x.cumsum(0) - x), False, LENGTHS, "lengths"),
        (lambda bag, ids, x: bag(ids, torch.cat([x.new_zeros(1), x])), True, ENDS, "ends"),
        (lambda bag, ids, x: bag(ids, x // 2), False, STARTS, "other"),
        (lambda bag, ids, x: (bag(ids, x), ids * 2), False, STARTS, "other"),
        (lambda bag, ids, x: bag(ids[:, None]).sum() + x, False, STARTS, None),
    ],
)
def test_the_form_of_a_list_is_found(function, closed, other, form):
    free = [{0: Dim.AUTO}] * 2
    program = torch.export.export(Model(function, closed), (IDS, other), dynamic_shapes=free)
    assert find_ragged(program) == ((Ragged("other", form, ("ids",)),) if form else ())


def test_a_bundle_declares_its_lists_with_all_that_has_an_item_for_each_id(tmp_path):
    class Weighted(nn.Module):
        def __init__(self):
            super().__init__()
            self.bag = EmbeddingBag(None, 2, mode="sum")

        def forward(self, tags, flag):
            return self.bag(*tags) * flag[:, None]

    folder = bundles.save(Weighted(), ((IDS, STARTS, torch.ones(5)), LENGTHS), tmp_path)
    assert read_manifest(folder).ragged == (Ragged("tags.1", "starts", ("tags.0", "tags.2")),)
