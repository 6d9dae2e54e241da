"""Triton's repositories and config.pbtxt, with Triton's own clients."""

import shutil

import numpy as np
import onnx
import pytest
import torch
import tritonclient.grpc
import tritonclient.http
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper
from tritonclient.grpc import model_config_pb2
from tritonclient.utils import InferenceServerException

from outsize.serve import triton
from outsize.serve.codes import ServingError
from outsize.serve.schema import POOL
from outsize.serve.settings import (
    Batching,
    Contents,
    Control,
    Declared,
    Execution,
    ModelSettings,
    Policy,
    Repositories,
    Reshape,
)

CONFIG = """
name: "add"
platform: "onnxruntime_onnx"
max_batch_size: 4
input [ { name: "x", data_type: TYPE_FP32, dims: [ 1 ], reshape: { shape: [ ] } }, ]
output [ { name: "y" data_type: TYPE_FP32 dims: [ 1 ] reshape { } label_filename: "l.txt" } ]
version_policy: { specific: { versions: [1] } }
dynamic_batching { preferred_batch_size: [2] max_queue_delay_microseconds: 100 }
instance_group [ { kind: KIND_CPU }, { count: 1 kind: KIND_CPU } ]
parameters { key: "intra_op_thread_count" value: { string_value: "1" } }
"""


def parse(text, encoding="utf-8"):
    return triton.to_triton_config(text.encode(encoding), "config.pbtxt")


def save_adder(folder, addend):
    x, y = (helper.make_tensor_value_info(name, 1, ["rows"]) for name in "xy")
    constant = onnx.numpy_helper.from_array(np.float32([addend]), "c")
    graph = helper.make_graph([helper.make_node("Add", "xc", "y")], "g", [x], [y], [constant])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    folder.mkdir(parents=True)
    onnx.save(model, folder / "model.onnx")


def connect(server, kind):
    return kind.InferenceServerClient(server.url if kind is tritonclient.http else server.target)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_as_people_write_it(encoding):
    config = parse(CONFIG.replace("\n", "\r\n"), encoding)
    assert config.policy == Policy(None, frozenset({1}))
    x, y = (Declared(name, "float32", (None,)) for name in "xy")
    assert config.execution == Execution(
        *(Batching(4, 4, None, 1e-4), 2, 1, "none"),
        contents=Contents("model.onnx", (x,), (y,)),
        max_rows=4,
        input_reshapes=(Reshape("x", (None, 1), (None,)),),
        output_reshapes=(Reshape("y", (None, 1), (None,)),),
    )
    assert config.ignored == ("output.label_filename", "dynamic_batching.preferred_batch_size")


def test_every_field_of_tritons_schema_has_a_fate():
    def paths(message, start=""):
        for field in message.fields:
            yield (path := start + field.name)
            if path in ("input", "output", "instance_group", "dynamic_batching"):
                yield from paths(field.message_type, f"{path}.")

    honoured = """name platform backend runtime version_policy max_batch_size input output
        instance_group dynamic_batching default_model_filename parameters input.name input.dims
        input.data_type input.reshape input.format input.optional output.name output.dims
        output.data_type output.reshape instance_group.name instance_group.kind
        instance_group.count instance_group.gpus instance_group.passive
        dynamic_batching.max_queue_delay_microseconds dynamic_batching.default_queue_policy"""
    known = {*honoured.split(), *triton._IGNORED, *triton._REFUSED}
    known |= {name.partition(".")[0] for name in triton._REFUSED}
    assert set(paths(model_config_pb2.ModelConfig.DESCRIPTOR)) - known == set()


def test_our_schema_is_tritons_to_the_last_field():
    def outline(message):
        return {
            (field.name, field.number, field.type, field.is_repeated): (
                outline(field.message_type)
                if field.message_type and field.name != "graph_lower_bound"
                else field.enum_type and {v.name: v.number for v in field.enum_type.values}
            )
            for field in message.fields
        }

    ours = POOL.FindMessageTypeByName("inference.ModelConfig")
    assert outline(ours) == outline(model_config_pb2.ModelConfig.DESCRIPTOR)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sequence_batching { oldest { max_candidate_sequences: 4 } }", "sequence_batching is not"),
        ('ensemble_scheduling { step [ { model_name: "a" } ] }', "ensemble_scheduling is not"),
        ('batch_input [ { kind: BATCH_ITEM_SHAPE target_name: "a" } ]', "batch_input is not"),
        ('input { name: "x" allow_ragged_batch: true }', "input.allow_ragged_batch is not"),
        ("model_transaction_policy { decoupled: True }", "decoupled is not"),
        ('backend: "python"', 'backend "python" is not supported. Write it as a handler.py'),
        ('platform: "tensorrt_plan"', 'platform "tensorrt_plan" is not'),
        ('parameters { key: "TF_SIGNATURE_DEF" value { string_value: "a" } }', "TF_SIGNATURE_DEF"),
        ('parameters { key: "threshold" value { string_value: "1" } }', 'parameter "threshold"'),
        ('default_model_filename: "../2/model.onnx"', "not inside the version's folder"),
        ('input { name: "x" dims: [2] reshape { shape: [3] } }', "differs in size"),
        ('input { name: "x" dims: [0] }', "must be positive"),
        ("max_batch_sise: 8", "line 1: there is no field .* Did you mean max_batch_size?"),
        ("instance_group { count: 1000 }", "at most 256"),
    ],
)
def test_a_field_that_would_change_an_answer_is_refused_by_name(text, message):
    with pytest.raises(ServingError, match=f"^config.pbtxt.*{message}"):
        parse(text)


@pytest.mark.parametrize(
    ("groups", "count", "gpus", "is_exact"),
    [
        ("{ count: 3 }", 3, "", True),
        ("{ kind: KIND_GPU }", 1, "all", True),
        ("{ kind: KIND_GPU count: 2 gpus: [2, 0] }, { kind: KIND_CPU passive: 1 }", 2, "0,2", True),
        ("{ kind: KIND_GPU gpus: 1 }, { kind: KIND_CPU count: 2 }", 2, "1", False),
    ],
)
def test_instance_groups(groups, count, gpus, is_exact):
    config = parse(f"instance_group [{groups}]")
    assert (config.execution.instances, config.execution.gpus) == (count, gpus)
    assert bool(config.ignored) != is_exact


def test_the_list_of_models_overrides_a_config(tmp_path):
    own = ModelSettings("m", tmp_path, Policy(is_given=True), {}, Execution(instances=5))
    merged = parse(CONFIG).beneath(own)
    assert (merged.policy, merged.execution.instances, merged.execution.threads) == (Policy(), 5, 1)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.integers(0, len(CONFIG)), st.integers(0, 12), st.text('-019{}[]:,"x \n', max_size=4))
def test_a_damaged_config_is_read_or_refused(start, length, text):
    try:
        outcome = parse(CONFIG[:start] + text + CONFIG[start + length :]).execution.max_rows >= 0
    except ServingError as error:
        outcome = str(error).startswith("config.pbtxt")
    assert outcome


@pytest.mark.parametrize("kind", [tritonclient.http, tritonclient.grpc], ids=["http", "grpc"])
def test_a_repository_with_tritons_client(start_server, tmp_path, kind):
    def infer(model, rows):
        x = kind.InferInput("x", list(np.shape(rows)), "FP32")
        x.set_data_from_numpy(np.float32(rows))
        return client.infer(model, [x]).as_numpy("y").tolist()

    def index():
        found = client.get_model_repository_index(**as_json)
        return {m["name"]: m["state"] for m in (found["models"] if as_json else found)}

    for version in (1, 2):
        save_adder(tmp_path / f"add/{version}", version)
    (tmp_path / "add/config.pbtxt").write_text(CONFIG)
    (tmp_path / ".git").mkdir()
    server = start_server([], repositories=Repositories((tmp_path,)))
    as_json = {"as_json": True} if kind is tritonclient.grpc else {}
    with connect(server, kind) as client:
        assert infer("add", [[1], [5]]) == [[2], [6]]
        with pytest.raises(InferenceServerException, match="5 rows, but max_batch_size is 4"):
            infer("add", [[1]] * 5)
        config = client.get_model_config("add", **as_json)
        assert config.get("config", config)["input"][0]["dims"] == ["1" if as_json else 1]

        save_adder(tmp_path / "new/7", 7)
        (tmp_path / "new/config.pbtxt").write_text("sequence_batching {}")
        with pytest.raises(InferenceServerException, match="sequence_batching is not supported"):
            client.load_model("new")
        with pytest.raises(InferenceServerException, match=r"has not loaded.*sequence_batching"):
            infer("new", [1])
        (tmp_path / "new/config.pbtxt").write_text("max_batch_size: 2")
        client.load_model("new")
        client.unload_model("add")
        assert (client.is_model_ready("add"), client.is_model_ready("new")) == (False, True)
        assert (infer("new", [1]), index()) == ([8], {"add": "UNAVAILABLE", "new": "READY"})
        with pytest.raises(InferenceServerException, match="3 rows, but max_batch_size is 2"):
            infer("new", [1, 2, 3])
        with pytest.raises(InferenceServerException, match='no model "add"'):
            infer("add", [[1]])
        with pytest.raises(InferenceServerException, match='cannot carry "config"'):
            client.load_model("add", config="{}")
        with pytest.raises(InferenceServerException, match="repository has no model"):
            client.load_model(f"..%2F{tmp_path.name}%2Fadd")
        client.load_model("add")
        assert infer("add", [[1]]) == [[2]]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_backend_picks_the_file_and_pytorchs_tensors_go_by_number(start_server, tmp_path):
    save_adder(tmp_path / "m/1", 100)
    traced = torch.jit.trace(lambda a, b: (a - b, a * b), (torch.ones(1), torch.ones(1)))
    traced.save(str(tmp_path / "m/1/model.pt"))
    port = '{{ name: "{}" data_type: TYPE_FP32 dims: -1 }}'.format
    (tmp_path / "m/config.pbtxt").write_text(
        f'backend: "pytorch" input [{port("B__1")}, {port("A__0")}] output {port("D__0")}'
    )
    server = start_server([], repositories=Repositories((tmp_path,)))
    assert server.json("m:predict", {"inputs": {"A__0": [5], "B__1": [2]}})[1] == {"outputs": [3]}


def test_a_config_that_turns_bad_or_empty_changes_nothing(stage):
    stage.write(1, 1)
    stage.write(2, 2)
    (config := stage.base / "config.pbtxt").write_text("version_policy { specific { versions: 1 }}")
    server = stage.start()
    for text, answer in [("", 1), ("version_policy { spec", 1), ("version_policy { all {} }", 2)]:
        config.write_text(text)
        server.refresh()
        assert stage.predict() == answer


def test_models_come_and_go_with_their_folders(stage):
    stage.write(1, 1)
    stage.server = stage._start_server(
        [], repositories=Repositories((stage.folder,), Control.POLL), poll_seconds=0.01
    )
    stage.write(1, 5, model="other")
    stage.until(lambda: stage.predict(model="other") == 5)
    shutil.rmtree(stage.base)
    stage.until(lambda: list(stage.server.service.models) == ["other"])
    assert stage.server.json("/v2/repository/models/other/unload", "")[0] == 403


def test_load_and_unload_have_a_reloads_guards(stage):
    stage.write(1, 1)
    stage.write(1, 5, model="other")
    repositories = Repositories((stage.folder,), Control.EXPLICIT)
    server = stage.start(repositories=repositories, network={"token": b"s3cret"})
    token, route = {"Authorization": "Bearer s3cret"}, "/v2/repository/models/{}".format
    assert server.json(route("other/load"), "")[0] == 401
    with (
        connect(server, tritonclient.grpc) as client,
        pytest.raises(InferenceServerException, match="UNAUTHENTICATED"),
    ):
        client.load_model("other")
    assert server.json(route("other/load"), "", token | {"Origin": "null"})[0] == 403
    assert server.json(route("m/unload"), "", token)[0] == 403
    assert list(server.service.models) == ["m"]
    assert server.json(route("other/load"), "", token) == (200, {})
    server.begin(server.service.reload([])).result()
    assert list(server.service.models) == ["other"]


def test_a_repository_that_cannot_be_served_stops_the_start(start_server, tmp_path):
    for folder in ("a/m/1", "b/m/1"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "a/m/config.pbtxt").touch()
    for folders, message in [("a b", "is in both"), ("a/m", "is one model"), ("c", "cannot list")]:
        with pytest.raises(ServingError, match=message):
            start_server(
                [], repositories=Repositories(tuple(tmp_path / f for f in folders.split()))
            )
