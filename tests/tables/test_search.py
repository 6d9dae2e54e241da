"""`search` against a whole matrix product in float64."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from outsize import bundles
from outsize.errors import ArgumentError, UnsupportedError
from outsize.modes import on_threads
from outsize.tables import Embedding, EmbeddingBag, bundled

ROWS, WIDTH = 3001, 19


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def filled(length, **options):
    table = Embedding(length, WIDTH, **options)
    ids = torch.arange(ROWS) if length else torch.randperm(ROWS) * 10**12 - 7
    table.add(
        ids[::2] if length else ids, torch.ones(1).expand(len(ids[::2] if length else ids), WIDTH)
    )
    return table


def assert_exact(found, table, queries, k):
    keys = table.keys()
    scores, places = (queries.double() @ table.take(keys).double().T).topk(k)
    assert torch.equal(found[1], keys[places])
    assert_close(found[0], scores.float())


@pytest.mark.parametrize("length", [ROWS, None], ids=["numbered", "keyed"])
@pytest.mark.parametrize("kind", ["in memory", "on disk", "bfloat16"])
def test_it_finds_the_largest_products(length, kind, tmp_path, monkeypatch):
    monkeypatch.setattr("outsize.segments.records._MOST_CHUNK_ROWS", 700)
    options = {"on disk": {"path": tmp_path}, "bfloat16": {"dtype": torch.bfloat16}}.get(kind, {})
    table = filled(length, **options)
    for shape, k in [((), 1), ((0,), 3), ((2, 35), 10), ((3,), 200)]:
        queries = torch.randn(*shape, WIDTH)
        assert_exact(table.search(queries, k), table, queries, k)


def test_a_score_keeps_its_bits_whatever_the_batch_or_the_threads():
    table, queries = filled(None), torch.randn(2500, WIDTH)
    together = table.search(queries)
    with on_threads(1):
        alone = table.search(queries[2300])
    assert_close([part[2300] for part in together], list(alone), rtol=0, atol=0)


def test_ties_go_by_id_and_neither_padding_nor_nan_comes_first():
    table = EmbeddingBag(None, WIDTH, padding_idx=2)
    table.put(torch.tensor([9, 2, 2**63 - 1, 4, -5]), torch.ones(5, WIDTH))
    table.put(torch.tensor([-5]), torch.full((1, WIDTH), torch.nan))
    scores, ids = table.search(torch.ones(WIDTH), 4)
    assert ids.tolist() == [4, 9, 2**63 - 1, -5]
    assert scores.tolist() == [WIDTH] * 3 + [-torch.inf]


@pytest.mark.parametrize(
    ("queries", "k", "message"),
    [
        (torch.ones(2, 3), 1, r"must have 19 numbers.*\(2, 3\)"),
        (torch.ones(WIDTH, dtype=torch.int64), 1, "floating-point tensor"),
        (torch.full((WIDTH,), torch.inf), 1, "NaN or infinity"),
        (torch.ones(WIDTH), 0, "at least 1, not 0"),
        (torch.ones(WIDTH), 6, "k is 6, but it has only 5 rows"),
        (torch.ones(WIDTH), 10**12, "at most 4,194,304"),
    ],
)
def test_a_bad_question_is_explained(queries, k, message):
    with pytest.raises(ArgumentError, match=message):
        Embedding(5, WIDTH).search(queries, k)


def test_a_table_too_long_to_go_through_is_refused_at_once(tmp_path):
    with pytest.raises(UnsupportedError, match="too many rows"):
        Embedding(10**12, WIDTH, path=tmp_path).search(torch.ones(WIDTH))


class Retrieval(nn.Module):
    def __init__(self, folder):
        super().__init__()
        places = [(ROWS, None), (None, None), (ROWS, folder / "a"), (None, folder / "b")]
        self.tables = nn.ModuleList(filled(length, path=path) for length, path in places)
        self.ranked = nn.ModuleList([filled(None), filled(None, path=folder / "c")])

    def forward(self, queries):
        found = [table.search(queries, 5) for table in self.tables]
        for table in self.ranked:
            scores, places = (queries @ table(keys := table.keys()).T).topk(table.row_count // 600)
            found.append((scores, keys[places]))
        return found


def test_a_saved_model_searches_and_ranks_its_keys_also_through_a_patch(tmp_path, monkeypatch):
    monkeypatch.setattr(bundled, "WORTH_SHARING", 1)
    model, queries = Retrieval(tmp_path).eval(), torch.randn(40, WIDTH)
    for _ in range(2):
        bundle = bundles.load(bundles.save(model, (queries[:1],), tmp_path / "model"))
        for found, table in zip(bundle(queries), [*model.tables, *model.ranked], strict=True):
            assert_exact(found, table, queries, 5)
            table.put(torch.tensor([found[1][0, 0], 8]), torch.stack([-queries[0], 9 * queries[1]]))
    assert len(list(bundle.path.glob("tables/*-patch.safetensors"))) == 3
