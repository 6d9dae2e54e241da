"""Whatever the settings claim, a request is answered as the model answers it alone."""

import asyncio

import numpy as np
import pytest

from outsize.serve.batching.audit import FIRST_BATCHES, SAMPLE_EVERY
from outsize.serve.batching.scheduler import Scheduler
from outsize.serve.codes import invalid
from outsize.serve.metrics import ModelMetrics
from outsize.serve.servable import Interface, Port, Signature
from outsize.serve.settings import Batching, Limits

PADDING = Batching(pad=True)


def serve(model, batching, rounds):
    """Each round's requests arrive together. Returns the answers, and each round's runs."""
    signature = Signature((Port("x", "", None, raw=True),), (Port("y", "", None),))
    queue = Scheduler(Interface("", {"s": signature}), batching, Limits(), ModelMetrics())
    answers, runs = [], []

    async def run(signature, inputs, outputs):
        runs[-1].append(inputs["x"].shape)
        return {"y": model(inputs["x"])}

    async def main():
        worker = asyncio.create_task(queue.work(run, lambda: True))
        for requests in rounds:
            runs.append([])
            found = await asyncio.gather(*(queue.predict("s", {"x": x}) for x in requests))
            answers.extend(answer["y"] for answer in found)
        worker.cancel()

    asyncio.run(asyncio.wait_for(main(), 60))
    return answers, runs


def check(model, batching, rounds):
    answers, runs = serve(model, batching, rounds)
    for answer, x in zip(answers, (x for requests in rounds for x in requests), strict=True):
        np.testing.assert_array_equal(answer, model(x), strict=True)
    return runs


def draw(*widths, rounds=FIRST_BATCHES + 2, rows=1):
    random = np.random.default_rng(0)
    return [[random.integers(1, 999, (rows, n)) * 1.0 for n in widths] for _ in range(rounds)]


def centred(x):
    return x - x.mean(0)


@pytest.mark.parametrize(
    "model",
    [lambda x: x.sum(1), lambda x: 2 * x, lambda x: x[:, :, None] * x[:, None, :]],
    ids=["pooled", "by position", "by pair"],
)
def test_padding_is_trimmed_and_goes_on_where_it_changes_nothing(model, caplog):
    runs = check(model, PADDING, draw(2, 5, 3))
    assert (runs[0], runs[-1]) == ([(3, 5), (1, 2), (1, 5), (1, 3)], [(3, 5)])
    assert not caplog.messages


def test_an_output_that_is_as_wide_as_the_padding_by_chance_is_not_trimmed():
    runs = check(lambda x: x.sum(1)[:, None] * np.arange(5), PADDING, draw(2, 4) + draw(2, 5))
    assert runs[-1] == [(2, 5)]


def test_strings_are_padded_with_empty_ones():
    words = [np.array([[b"a"]], object), np.array([[b"b", b"c"]], object)]
    assert check(lambda x: x.sum(1), PADDING, [words] * (FIRST_BATCHES + 1))[-1] == [(2, 2)]


@pytest.mark.parametrize("model", [lambda x: x.mean(1), lambda x: x[:, ::-1], lambda x: x[:, 1:]])
def test_padding_stops_where_it_changes_an_answer_and_joining_goes_on(model, caplog):
    runs = check(model, PADDING, draw(3, 3) + draw(2, 5, 2))
    assert runs[-1] == [(2, 2), (1, 5)]
    (line,) = caplog.messages
    assert 'requests to "s" are no longer padded' in line


@pytest.mark.parametrize(
    ("batching", "rounds"),
    [
        (Batching(), draw(2, 2)),
        (Batching(), [[np.ones((1, 2))] * 2] * (FIRST_BATCHES + 1) + draw(2, 2)),
        (Batching(4, allowed_sizes=(4,)), draw(2, rows=3)),
        (Batching(4, 100), draw(2, rows=9)),
        (Batching(1, 100), draw(2, rows=9)),
    ],
    ids=["joined", "after a probe's copies", "spare rows", "split", "split into rows"],
)
def test_rows_that_affect_each_other_are_no_longer_joined(batching, rounds, caplog):
    assert check(centred, batching, rounds)[-1] == [x.shape for x in rounds[-1]]
    (line,) = caplog.messages
    assert "no longer joined" in line
    assert 'output "y"' in line


def test_an_output_that_nobody_had_asked_for_gets_first_checks_of_its_own():
    outputs = Port("same", "", None), Port("centred", "", None)
    interface = Interface("", {"s": Signature((Port("x", "", None, raw=True),), outputs)})
    queue = Scheduler(interface, Batching(), Limits(), ModelMetrics())

    async def run(signature, inputs, outputs):
        return {name: inputs["x"] if name == "same" else centred(inputs["x"]) for name in outputs}

    async def main():
        worker = asyncio.create_task(queue.work(run, lambda: True))
        for wanted in ["same"] * (FIRST_BATCHES + 1) + ["centred"]:
            calls = (queue.predict("s", {"x": x}, [wanted]) for x in draw(2, 2)[0])
            answers = await asyncio.gather(*calls)
        worker.cancel()
        return [answer["centred"].tolist() for answer in answers]

    assert asyncio.run(asyncio.wait_for(main(), 60)) == [[[0, 0]]] * 2


def test_a_sample_finds_what_the_first_batches_did_not_show():
    def model(x):
        return centred(x) if x.min() < 0 else x

    later = [[-x for x in requests] for requests in draw(2, 2, rounds=SAMPLE_EVERY + 1)]
    _, runs = serve(model, Batching(), draw(2, 2, rounds=FIRST_BATCHES) + later)
    assert runs[FIRST_BATCHES:-2] == [[(2, 2)]] * (SAMPLE_EVERY - 1)
    assert runs[-2:] == [[(2, 2), (1, 2)], [(1, 2), (1, 2)]]


def test_rounding_and_values_that_are_not_finite_stop_nothing():
    def model(x):
        return np.float32([1, 1, 1, 0, np.nan, -np.inf] * np.ones_like(x[:, :1]) + 1e-7 * len(x))

    assert serve(model, Batching(), draw(2, 2))[1][-1] == [(2, 2)]


@pytest.mark.parametrize(("filler", "error", "runs"), [(0, 1e-7, 1), (-1e9, 0.5, 2)])
def test_a_constant_that_fills_an_output_is_no_measure_of_rounding(filler, error, runs):
    def model(x):
        return np.tile([filler] * 20 + [1, 2, 3, error * len(x)], (len(x), 1))

    assert len(serve(model, Batching(), draw(2, 2))[1][-1]) == runs


def test_a_model_that_takes_only_the_allowed_sizes_is_checked_in_them():
    def model(x):
        if len(x) != 4:
            raise invalid("it takes 4 rows.")
        return x

    rounds = draw(2, 2)
    answers, runs = serve(model, Batching(4, allowed_sizes=(4,)), rounds)
    np.testing.assert_array_equal(answers, np.concatenate(rounds))
    assert runs[-1] == [(4, 2)]
