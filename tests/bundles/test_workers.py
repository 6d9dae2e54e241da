"""Two workers save one bundle, which one process loads."""

from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from outsize import bundles, cluster, optim
from outsize.errors import ArgumentError, BundleError
from outsize.tables import Embedding, EmbeddingBag, EmbeddingBagCollection, bundled
from outsize.tables import export as workers
from outsize.train.parallel import parallel

ROWS, WIDTH = 31, 19
EVERY = torch.arange(ROWS)


class Model(nn.Module):
    def __init__(self, folder):
        super().__init__()
        sizes = {"numbered": (ROWS, WIDTH), "keyed": (None, WIDTH), "unused": (None, WIDTH)}
        self.many = EmbeddingBagCollection(sizes, sharded=True)
        self.limited = Embedding(ROWS, WIDTH, max_norm=1.0, sharded=True)
        self.tied = EmbeddingBag(ROWS, WIDTH, sharded=True)
        self.tied.weight = self.many["numbered"].weight
        self.whole = Embedding(None, WIDTH, max_norm=1.0)
        self.filed = EmbeddingBagCollection(sizes, sharded=True, max_norm=1.0, path=folder)
        self.head = nn.Linear(7 * WIDTH, 1)

    def forward(self, ids):
        parts = [*self.many({"numbered": ids, "keyed": ids * -(2**40)}).values()]
        parts += [self.limited(ids), self.tied(ids[:, None]), self.whole(ids)]
        parts += self.filed({"numbered": ids, "keyed": ids * -(2**40)}).values()
        return self.head(torch.cat(parts, 1))


def train_and_save(base):
    model = parallel(Model(base.with_name("tables")))
    optimizer = optim.SGD(model.parameters(), lr=0.1)

    def step():
        optimizer.zero_grad()
        model(EVERY[cluster.rank() : 25 : 2]).sum().backward()
        optimizer.step()

    step()
    with pytest.raises(ArgumentError, match="same base_path"):
        bundles.save(model, (EVERY,), base / str(cluster.rank()))
    with pytest.raises(BundleError, match="the model fails on example_args"):
        bundles.save(model, (EVERY.float(),), base)
    with (
        mock.patch.object(bundled, "write_pieces", side_effect=OSError("no space left")),
        pytest.raises(BundleError if cluster.rank() else OSError, match="no space left"),
    ):
        bundles.save(model, (EVERY,), base)
    step()
    with (
        mock.patch.object(workers, "_CHUNK_BYTES", 6 * WIDTH * 4),
        mock.patch.object(bundled, "WORTH_SHARING", 1),
    ):
        bundles.save(model, (EVERY[:2],), base)
        for tables in (model.many, model.filed):
            tables["numbered"].add(EVERY[:3], torch.ones(3, WIDTH))
            tables["keyed"].add(EVERY[29:] * -(2**40), torch.ones(2, WIDTH))
        folder = bundles.save(model, (EVERY[:2],), base)
    assert model.training
    with torch.no_grad():
        return folder, model.eval()(EVERY)


def test_every_worker_calls_save_and_one_bundle_holds_all_rows(tmp_path):
    base = tmp_path / "model"
    (folder, expected), (other_folder, _) = cluster.run(train_and_save, base, workers=2)
    assert sorted(base.iterdir()) == [base / "1", folder] == [base / "1", other_folder]
    assert_close(bundles.load(base)(EVERY), expected)
    patched = [Path(str(each).replace("-patch", "")) for each in folder.glob("*/*-patch.*")]
    assert [
        each.samefile(base / f"1/tables/{at}.safetensors")
        for at, each in enumerate(sorted(patched))
    ] == [True, True]
    # Five tables in memory, three indexes, and two patches with theirs.
    assert len(list(folder.glob("tables/*"))) == 12
    assert len(list(folder.glob("segments/*.rows"))) == 4
