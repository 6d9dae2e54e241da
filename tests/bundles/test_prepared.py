"""Prepared models, against the graphs that they were prepared from."""

import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn, tensor
from torch.testing import assert_close

from outsize import bundles
from outsize.bundles import manifest, prepared, tape
from outsize.bundles.program import Program
from outsize.errors import ArgumentError, IdError
from outsize.modes import on_threads
from outsize.storage.checksums import DamagedError
from outsize.tables import Embedding, EmbeddingBag, bundled

ROWS, WIDTH = 3000, 19


def program_of(function, *example, **modules):
    model = nn.ModuleDict(modules)
    model.forward = lambda x: function(x)
    shapes = [{0: torch.export.Dim.DYNAMIC}]
    program = Program(torch.export.export(model.eval(), example, dynamic_shapes=shapes))
    program.prepare()
    return program


def test_every_operator_gives_torchs_values_also_for_nan_and_infinity():
    small, large = nn.Linear(6, 7), nn.Linear(256, 259)
    matrices, picks = torch.randn(2, 3, 5), tensor([5, 0, 0])
    # The huge value's sums are then exact, so no processor's order of adding rounds them otherwise.
    large.weight.data[:, ::4] = torch.randint(1, 64, (259, 64)) / 1024

    def function(x):
        y, f = x.view(-1, 2, 3), nn.functional
        each = [x + 1, 2 - x, x * x.exp(), x / 3, -x, x.square(), x.relu(), f.leaky_relu(x, 0.3)]
        each += [x.abs().sqrt(), x.sign(), x.clamp(-1, 1), x.clamp(max=0), x.isnan() * x.tanh()]
        each += [x.nan_to_num(), x.sigmoid(), x.abs().log1p(), x.sin(), x.erf(), x.softmax(1)]
        joint = [small(x).relu_(), y.sum(1), y.mean((1, 2))[:, None], (y @ y.mT).flatten(1)]
        joint += [torch.einsum("rnb,nbc->rnc", y, matrices).flatten(1), x.index_select(1, picks)]
        joint += [x.gather(1, picks.expand(x.shape[0], -1)), f.pad(x, (1, 2), value=3.0)]
        wide = large(torch.cat([x[:, :4]] * 64, 1))
        return *each, torch.cat(joint, 1), wide, x @ small.weight[0], x.new_zeros(x.shape[0], 2)

    program = program_of(function, torch.ones(2, 6), small=small, large=large)
    assert program._prepared
    odd = tensor([torch.nan, torch.inf, -torch.inf, 0, -0.0, 2.0**100])
    for rows in (1, 5, 16, 17, 100):
        x = torch.randn(rows, 6)
        x[1:3] = torch.stack([odd, odd.roll(1).nan_to_num(0, 1e-40, -1)])[: len(x[1:3])]
        with torch.no_grad():
            assert_close(list(program.run({"x": x}).values()), function(x), equal_nan=True)


def test_large_layers_are_right_either_way_round_for_any_number_of_rows():
    layer, square = nn.Linear(256, 259), nn.Linear(256, 256)

    def function(x):
        y = square(x).relu()
        return layer((y @ square.weight).relu() + y), y

    program = program_of(function, torch.ones(2, 256), layer=layer, square=square)
    other = program.with_tensors({"square.weight": torch.zeros(256, 256)})
    for rows in range(1, 35):
        x = torch.randn(2 * rows, 256)[::2]
        with torch.no_grad():
            assert_close(list(program.run({"x": x}).values()), function(x))
        found = program.run_arrays({"x": x.numpy()})
        assert_close({k: torch.tensor(v) for k, v in found.items()}, program.run({"x": x}))
    assert other._prepared
    assert_close(list(other.run({"x": x}).values()), list(other(x)))


@pytest.mark.parametrize("size", [(2048, 1025), (32768, 2)])
def test_a_large_layers_bits_do_not_depend_on_the_threads_or_on_the_other_rows(size):
    layer = nn.Linear(*size)
    program = program_of(layer, torch.ones(2, size[0]), layer=layer)
    assert program._prepared
    for rows in (3, 9, 17, 27, 40):
        x = torch.randn(rows, size[0])
        with on_threads(2):
            [found] = program.run({"x": x}).values()
        assert_close(found, layer(x).detach())
        x[1] = torch.nan
        with on_threads(1):
            assert torch.equal(program.run({"x": x})["output_0"][::2], found[::2])


def test_arrays_of_a_new_type_or_shape_are_left_to_the_checks():
    program, x = program_of(lambda x: x * 3, torch.ones(2, 4)), torch.randn(5, 4)
    program.run({"x": x})
    assert program.run_arrays({"x": x.numpy()})
    for other in (x.double(), x[:, :3], x[:4]):
        assert program.run_arrays({"x": other.numpy()}) is None


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x - x.mean(0), "rows are not independent"),
        (lambda x: x @ x.T @ x, "rows are not independent"),
        (lambda x: torch.cat([x, x]).view(-1, 8), "rows are not independent"),
        (lambda x: x / x.shape[0], "it has aten.div"),
        (lambda x: x.argmax(1), "it has aten.argmax"),
        (lambda x: x.mul_(2), "it has aten.mul_"),
        (lambda x: torch.add(x, x, alpha=2), "unusual argument"),
        (lambda x: x + torch.rand(4), "it has aten.rand"),
        (lambda x: x[:, :1].squeeze(), "a single row"),
        (lambda x: x.nan_to_num() + (x.isnan() + x.isnan()), "it has aten.add"),
        (lambda x: x.view(torch.int32).view(torch.float32), "it has aten.view.dtype"),
        (lambda x: (x.view(-1, 2, 2).mT * 2).mT.view(-1, 4), "RuntimeError"),
    ],
)
def test_what_a_tape_cannot_do_is_left_to_torch(function, cause, caplog):
    with caplog.at_level(logging.DEBUG, "outsize.bundles"):
        assert not program_of(function, torch.ones(2, 4))._prepared
    assert cause in caplog.text


@pytest.mark.parametrize(
    ("function", "size"),
    [(lambda x: x @ x.mT, (512, 64)), (lambda x: (x - x.mT).sum(1), (3000, 1))],
)
def test_a_wide_model_is_left_to_torch_before_its_codes_fill_the_memory(
    function, size, monkeypatch
):
    stacked = []
    monkeypatch.setattr(torch, "stack", lambda *args: stacked.append(args[0][0].shape))
    assert not program_of(function, torch.ones(2, *size))._prepared
    assert not stacked


@pytest.mark.parametrize(
    ("function", "name", "wrong"),
    [(torch.relu, "_on_relu", "_on_abs"), (torch.nan_to_num, "_on_nan_to_num", "_codes")],
)
def test_a_tape_that_disagrees_on_its_trial_is_not_used(function, name, wrong, monkeypatch):
    monkeypatch.setattr(prepared.Tracer, name, getattr(prepared.Tracer, wrong))
    x = tensor([[-1, torch.nan, 0, 1]])
    found = program_of(function, torch.ones(2, 4)).run({"x": x})["output_0"]
    assert_close(found, function(x), equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_the_default_dtype_changes_nothing(dtype):
    program, x = program_of(lambda x: x * 3, torch.ones(2, 4)), torch.randn(40, 4)
    torch.set_default_dtype(dtype)
    try:
        with ThreadPoolExecutor(1) as pool:  # A thread has its own space.
            found = pool.submit(program.with_tensors({}).run, {"x": x}).result()
            space = pool.submit(lambda: program._prepared._tape.spaces.memory).result()
    finally:
        torch.set_default_dtype(torch.float32)
    assert space.dtype is torch.float32
    assert_close(found["output_0"], x * 3)


def test_the_compiler_is_kept_out_of_a_models_process(monkeypatch):
    asked = []
    monkeypatch.setattr(tape, "load", lambda kernel, apart=False: asked.append(apart))
    tape.Builder().finish()
    assert asked == [True, True]


class Lookups(nn.Module):
    def __init__(self):
        super().__init__()
        self.one, self.keyed = Embedding(ROWS, WIDTH, padding_idx=1), Embedding(None, WIDTH)
        self.mean = EmbeddingBag(None, WIDTH, padding_idx=2, max_rows=10**6)
        self.sum = EmbeddingBag(ROWS, WIDTH, mode="sum", padding_idx=3)
        self.top = nn.Linear(WIDTH, 2)
        for table in (self.one, self.keyed, self.mean):
            table.add(torch.arange(0, ROWS, 2), torch.ones(ROWS // 2, WIDTH))

    def forward(self, ids, listed, offsets):
        bags = self.mean(ids[:, 1:]), self.mean(listed, offsets), self.sum(listed, offsets)
        return self.one(ids), self.keyed(ids[:, 0]), *bags, self.top(bags[1])


def inputs(rows):
    ids, offsets = torch.randint(ROWS, (rows, 4)), torch.randint(3 * rows, (rows,)).sort().values
    ids[0], listed = torch.arange(4), torch.randint(ROWS, (3 * rows,))
    return {
        "ids": ids,
        "listed": listed.index_fill(0, tensor(1), 3),
        "offsets": offsets - offsets[0],
    }


def assert_as_the_graph(bundle, given):
    assert bundle.program._prepared
    found, wanted = list(bundle.program.run(given).values()), bundle(*given.values())
    assert_close(found[:-1], wanted[:-1], rtol=0, atol=0)
    assert_close(found[-1], wanted[-1])


@pytest.mark.parametrize("dtype", [None, "int8", "bfloat16"])
def test_lookups_keep_their_bits_through_patches_and_are_verified(dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(bundled, "WORTH_SHARING", 1)
    monkeypatch.setattr(manifest, "_LOAD_CHECK_BYTES", 0)
    model = Lookups()
    publisher = bundles.Publisher(model, tuple(inputs(2).values()), tmp_path, table_dtype=dtype)
    (bundle := bundles.load(publisher.publish())).program.prepare()
    for rows in (1, 40, 700):
        assert_as_the_graph(bundle, given := inputs(rows))
        for table in (model.one, model.keyed, model.mean):
            table.add(given["ids"][:9].flatten(), torch.ones(given["ids"][:9].numel(), WIDTH))
        model.mean.weight.store.drop(gone := given["listed"][:5].unique().numpy())
        [journal] = (j for j in publisher._journals.values() if j.weight is model.mean.weight)
        journal.add(gone, False)
        nn.init.normal_(model.top.weight)
        bundle = bundle._with_values_of(publisher.publish())
        assert_as_the_graph(bundle, given)
    with on_threads(1):
        alone = bundle.program.run(
            {**given, "offsets": given["offsets"][:2], "ids": given["ids"][:2]}
        )
    assert torch.equal(alone["output_5"][0], bundle.program.run(given)["output_5"][0])

    for name, value, error in [("ids", ROWS, IdError), ("offsets", 10**6, ArgumentError)]:
        with pytest.raises(error, match=str(value)):
            bundle.program.run(given | {name: given[name].index_fill(0, tensor(5), value)})


def test_int8_rows_of_as_many_bytes_as_bfloat16s_keep_their_values(tmp_path):
    table, ids = Embedding.from_pretrained(torch.zeros(10, 4)), tensor([7, 8])
    publisher = bundles.Publisher(table, (ids,), tmp_path, table_dtype="int8")
    (bundle := bundles.load(publisher.publish())).program.prepare()
    table.add(ids, torch.full((2, 4), 127.0))
    program = bundle._with_values_of(publisher.publish()).program
    assert program._prepared
    assert_close(program.run({"input": ids})["output_0"], table(ids))


def test_a_damaged_row_is_never_answered_with(tmp_path, monkeypatch):
    monkeypatch.setattr(manifest, "_LOAD_CHECK_BYTES", 0)
    folder = bundles.save(Embedding(100_000, WIDTH), (tensor([0]),), tmp_path)
    with (folder / "tables/0.safetensors").open("r+b") as file:
        file.seek(4096 + 2000 * WIDTH * 4)
        file.write(b"damage")
    (program := bundles.load(folder).program).prepare()
    assert program._prepared
    assert program.run({"input": tensor([90_000])})["output_0"].any()
    with pytest.raises(DamagedError):
        program.run({"input": tensor([2000])})
