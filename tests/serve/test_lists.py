"""Requests with lists are joined, and each gets the answer that it would get alone."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from outsize import bundles
from outsize.serve.batching import audit
from outsize.serve.batching.batches import count_rows
from outsize.serve.batching.scheduler import Scheduler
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
        metrics = server.text("/monitoring/prometheus/metrics")[1]
        assert f'outsize_batch_requests_count{{model_name="{name}"' in metrics
        assert server.service.models[name].available[1].scheduler._audits["serving_default"].joins
