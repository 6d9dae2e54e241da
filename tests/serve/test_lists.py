"""Requests with lists are joined, and each gets the answer that it would get alone."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import tritonclient.grpc as triton
from hypothesis import given, settings
from hypothesis import strategies as st

from outsize import bundles
from outsize.feed.encoding import Encoding
from outsize.serve.batching import audit
from outsize.serve.batching.batches import count_rows
from outsize.serve.batching.scheduler import Scheduler
from outsize.serve.codecs import json_arrays
from outsize.serve.codecs.raw import Budget
from outsize.serve.codes import ServingError
from outsize.serve.metrics import ModelMetrics
from outsize.serve.servable import Interface, Lists, Port, Signature
from outsize.serve.settings import Batching, Limits

FORMS = {
    "starts": lambda ends: [0, *ends[:-1]],
    "ends": lambda ends: ends,
    "bounds": lambda ends: [0, *ends],
    "lengths": lambda ends: np.diff([0, *ends]),
}


@pytest.fixture(autouse=True, scope="module")
def unchecked():
    """Or the audit would hide a wrong join."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(audit, "FIRST_BATCHES", 0)
        yield


def signature(form):
    inputs = tuple(Port(name, "int64", (None,)) for name in ("ids", "divider", "flag"))
    return Signature(inputs, (Port("y", "int64", None),), lists=(Lists("divider", form, ("ids",)),))


def request(form, rows):
    divider = FORMS[form](np.cumsum(list(map(len, rows))))
    columns = {"ids": [i for row in rows for i in row], "divider": divider, "flag": [1] * len(rows)}
    return {name: np.array(values, np.int64) for name, values in columns.items()}


@settings(max_examples=60, deadline=None)
@given(
    st.sampled_from(sorted(FORMS)),
    st.sampled_from([Batching(), Batching(16, allowed_sizes=(7, 16)), Batching(2, 100)]),
    st.lists(
        st.lists(st.lists(st.integers(0, 99), max_size=3), min_size=1, max_size=4),
        min_size=1,
        max_size=4,
    ),
)
def test_lists_are_joined_filled_and_split_in_every_form(form, batching, requests):
    queue = Scheduler(Interface("", {"s": signature(form)}), batching, Limits(), ModelMetrics())
    runs = []

    async def run(name, inputs, outputs):
        ids, divider = inputs["ids"], inputs["divider"]
        cuts = {"starts": divider[1:], "bounds": divider[1:-1], "ends": divider[:-1]}
        runs.append(rows := np.split(ids, cuts.get(form, divider.cumsum()[:-1])))
        np.testing.assert_equal(inputs, request(form, rows))
        return {"y": np.array([row.sum() for row in rows])}

    async def main():
        worker = asyncio.create_task(queue.work(run, lambda: True))
        answers = await asyncio.gather(*(queue.predict("s", request(form, r)) for r in requests))
        worker.cancel()
        return [answer["y"].tolist() for answer in answers]

    assert asyncio.run(main()) == [list(map(sum, rows)) for rows in requests]
    assert len(runs) == 1 or batching.batch_rows == 2
    assert max(map(len, runs)) <= batching.batch_rows


@pytest.mark.parametrize(
    ("form", "divider", "rows"),
    [
        ("starts", [0, 3], 2),
        ("starts", [1, 2], 0),
        ("starts", [0, 4], 0),
        ("starts", [0, 1, 2], 0),
        ("bounds", [0, 1, 2], 0),
        ("ends", [4, 3], 0),
        ("lengths", [4, -1], 0),
        ("lengths", [2, 2], 0),
        ("other", [0, 1], 0),
    ],
)
def test_a_request_that_could_reach_anothers_ids_runs_alone(form, divider, rows):
    inputs = {"ids": np.array([5, 6, 7]), "divider": np.array(divider), "flag": np.array([0, 1])}
    assert count_rows(signature(form), inputs, Batching()) == rows


def test_copies_of_one_list_do_not_pass_for_rows_that_differ():
    checks = audit.Audit(False, signature("starts").lists)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(audit, "FIRST_BATCHES", 1)
        kinds = [checks.kind(request("starts", [[1, 2], [1, n]]), ["y"], False) for n in (2, 3)]
    assert kinds == [audit.Kind.COPIES, audit.Kind.MIXED]


def test_bags_are_joined_in_a_bundle_and_in_a_file_that_declares_nothing(tmp_path, start_server):
    bag = torch.nn.EmbeddingBag.from_pretrained(torch.arange(9.0)[:, None], mode="sum")
    example = torch.tensor([1, 2, 3]), torch.tensor([0, 1])
    bundles.save(bag, example, tmp_path / "bundle")
    (tmp_path / "plain/1").mkdir(parents=True)
    exported = torch.export.export(bag, example, dynamic_shapes=[{0: torch.export.Dim.AUTO}] * 2)
    torch.export.save(exported, tmp_path / "plain/1/bags.pt2")
    models = {name: tmp_path / name for name in ("bundle", "plain")}
    server = start_server(models, batching=Batching(8, wait_seconds=3600))
    bodies = [{"inputs": {"input": [row] * (row % 3), "offsets": [0]}} for row in range(1, 9)]
    for name in models:
        with ThreadPoolExecutor(8) as pool:
            replies = list(pool.map(server.json, [f"{name}:predict"] * 8, bodies))
        assert replies == [(200, {"outputs": [[row * (row % 3)]]}) for row in range(1, 9)]


class Tagged(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bag = torch.nn.EmbeddingBag(101, 1, mode="sum")

    def forward(self, numeric, ids_0, offsets_0):
        return self.bag(ids_0 % 101, offsets_0)[:, 0] + numeric[:, 3]


def test_a_list_column_is_answered_as_predict_answers_it_in_one_batch(tmp_path, start_server, tfs):
    encoding = Encoding((), (), dates=("day",), lists=("tags",))
    rows, days = [["a", "b, c", "7"], [], ["é"]], ["2024-12-31", "1 May 2020", "2001-02-03"]
    example = tuple(encoding.encode({"day": days, "tags": rows}).values())
    bundle = bundles.load(bundles.save(Tagged(), example, tmp_path, encoding=encoding))
    server = start_server({"m": tmp_path}, batching=Batching(21, wait_seconds=3600))
    separated, padded = ["a|7", "", "é"], [[*row, "", "", "", ""][:4] for row in rows]

    def by_rows(tags):
        instances = [{"day": day, "tags": cell} for day, cell in zip(days, tags, strict=True)]
        return server.json("m:predict", {"instances": instances})[1]["predictions"]

    def by_columns(tags):
        return server.json("m:predict", {"inputs": {"day": days, "tags": tags}})[1]["outputs"]

    def by_predict(tags):
        reply = tfs.Prediction(server.channel).Predict(tfs.request({"day": days, "tags": tags}), 60)
        return reply.outputs["output_0"].float_val

    def by_infer(tags):
        arrays = {"day": np.array(days, object), "tags": np.array(tags, object)}
        given = [
            triton.InferInput(name, array.shape, "BYTES").set_data_from_numpy(array)
            for name, array in arrays.items()
        ]
        with triton.InferenceServerClient(server.target) as client:
            return client.infer("m", given, client_timeout=60).as_numpy("output_0")

    asked = [
        (by_rows, [["a", "b, c", 7], None, "é"], rows),
        (by_columns, rows, rows),
        (by_columns, separated, separated),
        (by_predict, padded, rows),
        (by_predict, separated, separated),
        (by_infer, [row[:3] for row in padded], rows),
        (by_infer, separated, separated),
    ]
    with ThreadPoolExecutor(len(asked)) as pool:
        answers = list(pool.map(lambda case: case[0](case[1]), asked))
    for answer, (_, _, tags) in zip(answers, asked, strict=True):
        (wanted,) = bundle.predict({"day": days, "tags": tags}).values()
        np.testing.assert_array_equal(np.float32(answer), wanted)


@given(st.lists(st.none() | st.text() | st.lists(st.integers(0, 9) | st.text(), max_size=9)))
def test_a_column_of_lists_is_read_whole_however_it_is_cut(column):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_arrays, "PIECE_BYTES", 16)
        parsed = json_arrays.parse_json(json.dumps(column).encode(), 8)
    assert json_arrays.read_lists(parsed, "tags", Budget(1 << 20)).tolist() == column


@pytest.mark.parametrize(
    ("column", "words"),
    [("a", "one item for each row"), ([[["a"]]], "lists of lists"), ([[1] * 99], "over the limit")],
)
def test_a_column_that_is_not_of_lists_is_refused(column, words):
    with pytest.raises(ServingError, match=words):
        json_arrays.read_lists(column, "tags", Budget(1000))
