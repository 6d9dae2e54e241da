"""One test for each name, so that a new torch says which of them it has broken."""

import ast
import importlib
import re
import subprocess
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn

import outsize
from outsize import torch_private as private

SOURCE = Path(outsize.__file__).parent
TREES = {path: ast.parse(path.read_text()) for path in sorted(SOURCE.rglob("*.py"))}
OWN = TREES.pop(SOURCE / "torch_private.py")
# Those of Python's own library, and TensorFlow's one.
NOT_TORCHS = {
    *("_args_from_interpreter_flags", "_asdict", "_current_frames", "_exit", "_fields"),
    "_field_defaults",
    *("_getframe", "_make", "_make_callable_from_options", "_replace", "_run_exitfuncs"),
    "_shutdown",
}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def defined_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            if isinstance(node, ast.Name):
                yield node.id
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
                yield node.attr


def foreign_names(tree, ours):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            if re.search(r"\btorch\b.*[. ]_[a-zA-Z]", line := ast.unparse(node)):
                yield line
        elif isinstance(node, ast.Attribute) and is_private(node.attr):
            text = ast.unparse(node)
            if node.attr not in ours or re.match(r"(torch|nn|dist)\b", text):
                yield text


def test_no_other_file_uses_a_private_name_of_torch():
    ours = NOT_TORCHS.union(*map(defined_names, TREES.values()))
    found = {path.name: list(foreign_names(tree, ours)) for path, tree in TREES.items()}
    assert {name: uses for name, uses in found.items() if uses} == {}
    assert "module._buffers" in foreign_names(OWN, NOT_TORCHS)


def test_every_name_has_a_test():
    names = {node.name for node in OWN.body if isinstance(node, ast.FunctionDef)}
    names |= {node.targets[0].id for node in OWN.body if isinstance(node, ast.Assign)}
    names |= {node.target.id for node in OWN.body if isinstance(node, ast.AnnAssign)}
    tested = set(re.findall(r"private\.(\w+)", Path(__file__).read_text()))
    assert {name for name in names if not is_private(name)} <= tested


def test_pytree_has_all_that_the_source_calls():
    source = "".join(map(Path.read_text, TREES))
    used = set(re.findall(r"\bpytree\.(\w+)", source))
    assert "tree_leaves" in used
    assert used <= set(dir(private.pytree))
    assert private.pytree.tree_leaves({"a": (1, [2]), "b": 3}) == [1, 2, 3]


class Hollow(torch.Tensor):
    __torch_function__ = private.NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise LookupError(func.overloadpacket.__name__)


def test_a_tensor_without_values_has_a_shape_and_sees_operators():
    hollow = private.without_values(Hollow, (1 << 40, 2, 3), torch.float16, "cpu")
    assert (type(hollow), hollow.shape, hollow.dtype) == (Hollow, (1 << 40, 2, 3), torch.float16)
    with pytest.raises(LookupError, match="sin"):
        hollow.sin()
    with private.below_autograd(), pytest.raises(LookupError, match="instance_norm"):
        nn.functional.instance_norm(hollow)


def test_a_lazy_clone_keeps_its_values():
    original = torch.ones(4)
    clone = private.lazy_clone(original)
    if private.CAN_CLONE_LAZILY:
        assert clone.const_data_ptr() == original.const_data_ptr()
    original += 1
    assert clone.tolist() == [1] * 4


def test_views_share_memory_and_a_version():
    whole = torch.zeros(4)
    assert private.shares_memory(whole, whole[2:])
    assert not private.shares_memory(whole, whole.clone())
    before = private.version_of(whole)
    whole[2:].add_(1)
    assert private.version_of(whole) == before + 1
    with torch.inference_mode():
        assert private.version_of(torch.zeros(1).add_(1)) == 0


def test_sparse_parts_keep_duplicates():
    sparse = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (3,), check_invariants=True)
    assert [part.tolist() for part in private.sparse_parts(sparse)] == [[[1, 1]], [2, 3]]


def test_each_is_divided_in_place():
    tensors = [torch.tensor([2.0]), torch.tensor([6.0])]
    private.divide_each(tensors, 2)
    assert [each.item() for each in tensors] == [1, 3]


def test_a_dispatch_mode_sees_a_bag_unless_it_is_left():
    seen = []

    class Noting(private.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func.overloadpacket)
            return func(*args, **kwargs or {})

    bag, ids = nn.EmbeddingBag(3, 2), torch.tensor([[1]])
    with Noting():
        with private.outside_tracing():
            bag(ids)
        assert not seen
        bag(ids)
    assert set(seen) & set(private.BAG_OPERATORS)


def test_fake_tensors_count_as_a_trace():
    assert not private.is_traced()
    with private.FakeTensorMode():
        assert private.is_traced()
        assert torch.empty(1 << 40).numel() == 1 << 40


def test_a_schema_names_the_arguments():
    schema = private.schema_of(torch.ops.aten.add_.Tensor)
    assert [argument.name for argument in schema.arguments] == ["self", "other", "alpha"]
    assert schema.is_mutable
    assert private.schema_of(len) is None


def test_onednn_transposes_as_torch_does():
    layer, x = nn.ConvTranspose3d(2, 3, 2, stride=2), torch.rand(1, 2, 3, 3, 3)
    with torch.no_grad():
        options = [0] * 3, [0] * 3, [2] * 3, [1] * 3, 1
        found = private.onednn_transposed_convolution(x, layer.weight, layer.bias, *options)
        torch.testing.assert_close(found, layer(x))


def test_the_innermost_function_mode_is_found():
    assert private.innermost_function_mode() is None
    with torch.overrides.BaseTorchFunctionMode() as mode:
        assert private.innermost_function_mode() is mode


def test_a_backward_pass_tells_of_itself():
    notes = []

    class Noting(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            notes.append(private.is_in_custom_function())
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            private.after_backward(lambda: notes.append(private.running_node()))
            notes.append((private.running_node().name(), private.backward_keeps_graph()))
            numbers.add(private.backward_number())
            return grad

    numbers = {private.backward_number()}
    loss = Noting.apply(torch.ones((), requires_grad=True))
    loss.backward(retain_graph=True)
    loss.backward()
    assert notes == [True, ("NotingBackward", True), None, ("NotingBackward", False), None]
    assert len(numbers) == 3
    assert not private.is_in_custom_function()


def test_a_module_shows_what_it_holds():
    norm = nn.BatchNorm1d(2)
    norm.register_buffer("cache", None, persistent=False)
    assert private.own_parameters(norm) == {"weight": norm.weight, "bias": norm.bias}
    assert private.own_parameters(nn.Linear.__new__(nn.Linear)) == {}
    private.own_buffers(norm)["cache"] = cache = torch.ones(1)
    assert norm.cache is cache
    assert private.is_persistent(norm, "running_mean")
    assert not private.is_persistent(norm, "cache")
    assert private.own_modules(nn.Sequential(norm, norm)) == {"0": norm, "1": norm}


@pytest.mark.parametrize("kind", ["forward_pre", "forward", "full_backward_pre", "full_backward"])
def test_hooks_are_found(kind):
    layer = nn.ReLU()
    assert not private.has_hooks(layer)
    getattr(layer, f"register_{kind}_hook")(print)
    assert private.has_hooks(layer)
    assert private.has_backward_hooks(layer) == ("backward" in kind)


def test_conversions_pass_through_one_hook():
    class Doubling(nn.Linear):
        def _apply(self, fn, recurse=True):
            private.convert_tensors(self, lambda tensor: fn(tensor).double(), recurse)
            return self

    assert nn.Sequential(Doubling(1, 1)).half()[0].weight.dtype == torch.float64


def test_the_stack_shows_the_modules_being_called():
    class Looking(nn.Module):
        def forward(self, _):
            frames = traceback.walk_stack(sys._getframe())
            return [private.called_module(frame) for frame, _ in frames]

    model = nn.Sequential(Looking())
    assert [module for module in model(0) if module is not None] == [model[0], model]


def test_the_norms_have_bases():
    assert isinstance(nn.SyncBatchNorm(2), private.BatchNorm)
    assert isinstance(nn.InstanceNorm3d(2), private.RunningNorm)
    assert not isinstance(nn.InstanceNorm3d(2), private.BatchNorm)
    with pytest.raises(ValueError, match="4D"):
        private.check_dimensions(nn.BatchNorm2d(2), torch.ones(1, 2))


def test_a_states_metadata_reaches_its_module():
    norm = nn.BatchNorm1d(2)
    state = norm.state_dict()
    assert private.state_metadata(state)[""] == {"version": 2}
    del state["num_batches_tracked"]
    with pytest.raises(RuntimeError, match="Missing"):
        norm.load_state_dict(state)
    private.set_state_metadata(state, {"": {"version": 1}})  # It had no such count.
    norm.load_state_dict(state)


def test_ddp_and_its_store_are_found():
    class Asking(nn.Linear):
        def forward(self, _):
            return private.is_under_ddp()

    store = dist.HashStore()
    dist.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        private.default_store().set("key", "value")
        assert private.default_store().get("key") == b"value"
        model = Asking(1, 1)
        assert nn.parallel.DistributedDataParallel(model)(0)
        assert not model(0)
    finally:
        dist.destroy_process_group()


@pytest.fixture
def weight(monkeypatch):
    """With a gradient. Hooks in torch end with the test."""
    for owner, name in [
        (nn.utils.clip_grad, "_get_total_norm"),
        (torch.amp.GradScaler, "_unscale_grads_"),
        (torch.amp.grad_scaler._MultiDeviceReplicator, "get"),
    ]:
        monkeypatch.setattr(owner, name, getattr(owner, name))
    return nn.Parameter(torch.ones(()))


def test_clipping_is_seen(weight):
    seen = []
    private.before_clipping(seen.extend)
    weight.backward()
    assert nn.utils.clip_grad_norm_([weight], 0.5) == 1
    assert seen == [weight.grad]


def test_a_scaler_skips_the_step_that_it_is_told_to(weight):
    sent = []
    private.after_unscaling(lambda _, flags: flags[0].fill_(1))
    private.after_scale_is_sent(lambda *devices: sent.append(devices))
    scaler, optimizer = torch.amp.GradScaler("cpu"), torch.optim.SGD([weight], lr=1)
    scaler.scale(weight * 1).backward()
    scaler.step(optimizer)
    assert weight == 1
    assert set(sent) == {(torch.device("cpu"),) * 2}


def test_compiling_is_told_from_running():
    def asking(x):
        return x + private.is_compiling()

    outside = private.uncompiled(asking)
    compiled = torch.compile(lambda x: (asking(x), outside(x)), backend="eager")
    assert [int(each) for each in compiled(torch.zeros(()))] == [1, 0]


def test_what_torch_imports_on_use_exists():
    assert all(map(importlib.import_module, private.IMPORTED_ON_USE))


def test_a_graph_loads_with_no_more_imports(tmp_path):
    free = [{0: torch.export.Dim.AUTO}]
    exported = torch.export.export(nn.Linear(2, 2), (torch.ones(2, 2),), dynamic_shapes=free)
    torch.export.save(exported, tmp_path / "m.pt2")
    program = """if True:
        import sys, torch
        from outsize import torch_private as private
        assert not private.has_imported_compiler()
        private.import_compiler()
        assert private.has_imported_compiler()
        private.import_graph_loader()
        before = set(sys.modules)
        torch.export.load(sys.argv[1]).module()(torch.ones(3, 2))
        assert len(set(sys.modules) - before) < 10, set(sys.modules) - before
    """
    subprocess.run([sys.executable, "-c", program, tmp_path / "m.pt2"], check=True, timeout=120)


def test_a_graph_runs_apart_from_its_module():
    module = torch.export.export(nn.Linear(2, 1), (x := torch.ones(1, 2),)).module()
    forward, attributes = private.taken_apart(module)
    own = SimpleNamespace(**attributes | {"bias": attributes["bias"] + 1})
    torch.testing.assert_close(forward(own, x), module(x) + 1)


def test_a_graphs_guards_example_and_devices_can_be_changed(tmp_path):
    class Shorter(nn.Module):
        def forward(self, x):
            return x.new_empty(x.shape[0] - 1, 3) * 2

    def export():
        return torch.export.export(
            Shorter(), (torch.ones(4),), dynamic_shapes=[[torch.export.Dim.AUTO]]
        )

    program = export()
    assert any(guard.endswith("!= 1") for guard in private.guards_of(program))
    with private.assuming_no_sizes():
        assert not any(guard.endswith("!= 1") for guard in private.guards_of(export()))
    private.set_guards(program, ["L['x'].size()[0] != 5"])
    with pytest.raises(AssertionError, match="Guard failed"):
        program.module()(torch.ones(5))
    private.set_example(program, ((torch.zeros(3),), {}))
    assert program.example_inputs[0][0].tolist() == [0] * 3

    torch.export.save(program, tmp_path / "m.pt2")
    with private.loading_graphs_onto(torch.device("meta")):
        loaded = torch.export.load(tmp_path / "m.pt2")
    assert loaded.graph.find_nodes(op="placeholder")[0].meta["val"].device.type == "meta"


def test_a_saved_graph_is_edited_as_it_loads(tmp_path):
    def edit(saved):
        saved.graph_module.module_call_graph[0].signature.forward_arg_names = ["renamed"]
        return False

    torch.export.save(torch.export.export(nn.ReLU(), (torch.ones(2),)), tmp_path / "m.pt2")
    with private.editing_saved_graphs(edit):
        edited = torch.export.load(tmp_path / "m.pt2")
    assert edited.module_call_graph[0].signature.forward_arg_names == ["renamed"]
    assert edited.example_inputs is None
    assert torch.export.load(tmp_path / "m.pt2").example_inputs is not None


def test_an_operator_written_in_python_gives_its_function():
    def same(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    torch.library.custom_op("tests::same", same, mutates_args=())
    assert private.python_operator("tests::same") == (same, "(Tensor x) -> Tensor")
    assert private.python_operator("aten::add") is None


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_traced_file_knows_its_inputs_and_is_no_compiled_package(tmp_path):
    torch.jit.save(torch.jit.trace(nn.ReLU(), torch.ones(2, 3).half()), path := tmp_path / "m.pt")
    *_, given = private.load_torchscript(path, torch.device("cpu"))[1].inputs()
    assert (given.type().dtype(), given.type().sizes()) == (torch.half, [2, 3])
    with pytest.raises(RuntimeError, match="model"):
        private.load_compiled_package(path, torch.device("cpu"))
