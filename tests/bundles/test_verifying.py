"""Tables too large to verify at load: no damaged row is answered with."""

import json

import numpy as np
import pytest
import torch
from torch import nn

from outsize import bundles
from outsize.bundles import manifest
from outsize.errors import BundleError, StorageError
from outsize.storage.checksums import write_document
from outsize.tables import Embedding, EmbeddingBag

ROWS, WIDTH = 40_000, 19
EVERY = torch.arange(ROWS)


@pytest.fixture(autouse=True)
def every_table_is_large(monkeypatch):
    monkeypatch.setattr(manifest, "_LOAD_CHECK_BYTES", 0)


def flip(path, at):
    with path.open("r+b") as file:
        file.seek(at)
        byte = file.read(1)[0]
        file.seek(at)
        file.write(bytes([byte ^ 0x40]))


def table_of(kind):
    if kind == "keyed":
        (table := Embedding(None, WIDTH)).put(EVERY, torch.randn(ROWS, WIDTH))
        return table
    kinds = {"ours": Embedding, "our bag": EmbeddingBag, "torch": nn.Embedding}
    return kinds.get(kind, nn.EmbeddingBag)(ROWS, WIDTH)


@pytest.mark.parametrize("kind", ["ours", "our bag", "keyed", "torch", "torch bag"])
def test_a_damaged_row_is_refused_and_others_are_answered(tmp_path, kind):
    table = table_of(kind).eval()
    folder = bundles.save(table, (EVERY[:2, None],), tmp_path)
    at = 2 * 65536  # A row lies across this boundary, and only its end is damaged.
    row = (at - 4096) // (4 * WIDTH)
    flip(folder / "tables/0.safetensors", at)
    bundle, sound = bundles.load(folder), torch.tensor([[0], [row - 1], [ROWS - 1]])
    for _ in range(2):
        assert torch.equal(bundle(sound), table(sound))
        with pytest.raises(StorageError, match=r"tables/0\.safetensors is damaged"):
            bundle(torch.tensor([[0], [row]]))


def test_a_damaged_index_never_hides_a_key(tmp_path):
    folder = bundles.save(table := table_of("keyed").eval(), (EVERY[:2],), tmp_path)
    index = folder / "tables/1.safetensors"
    slots = np.fromfile(index, np.int64, offset=4096).reshape(-1, 2)
    slot = 5000 + np.flatnonzero(slots[5000:, 1])[0]
    flip(index, 4096 + 16 * slot)
    bundle = bundles.load(folder)
    with pytest.raises(StorageError, match=r"tables/1\.safetensors is damaged"):
        bundle(torch.tensor([slots[slot, 0]]))
    far = torch.from_numpy(slots[20_000:30_000])
    keys = far[far[:, 1] > 0, 0]
    assert torch.equal(bundle(keys), table(keys))


@pytest.mark.parametrize("name", ["0", "0-patch"])
def test_both_files_of_a_patched_table_are_verified(tmp_path, name):
    bundles.save(table := Embedding(4 * ROWS, WIDTH).eval(), (EVERY[:2],), tmp_path)
    table.put(EVERY[5000:], torch.randn(ROWS - 5000, WIDTH))
    folder = bundles.save(table, (EVERY[:2],), tmp_path)
    assert torch.equal(bundles.load(folder)(EVERY), table(EVERY))
    flip(folder / f"tables/{name}.safetensors", 100_000)
    bundle = bundles.load(folder)
    with pytest.raises(StorageError, match=rf"tables/{name}\.safetensors is damaged"):
        bundle(EVERY)


def test_a_table_that_is_read_whole_is_verified_at_load(tmp_path):
    class Tied(Embedding):
        def forward(self, ids):
            return super().forward(ids) @ self.weight.T

    folder = bundles.save(Tied(ROWS, WIDTH), (EVERY[:2],), tmp_path)
    flip(folder / "tables/0.safetensors", 100_000)
    with pytest.raises(BundleError, match="is damaged"):
        bundles.load(folder)


def test_a_table_without_digests_of_blocks_is_verified_at_load_and_gains_them(tmp_path):
    folder = bundles.save(table := table_of("ours"), (EVERY[:2],), tmp_path)
    document = json.loads((folder / "bundle.json").read_text())
    for checksum in document["files"].values():
        del checksum["blocks"]
    del document["checksum"]
    (folder / "bundle.json").unlink()
    write_document(folder / "bundle.json", "outsize.bundle", document)
    later = bundles.save(table, (EVERY[:2],), tmp_path)
    flip(later / "tables/0.safetensors", 100_000)  # The two share it.
    with pytest.raises(BundleError, match="is damaged"):
        bundles.load(folder)
    bundle = bundles.load(later)
    with pytest.raises(StorageError, match="is damaged"):
        bundle(EVERY)
