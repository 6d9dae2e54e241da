"""Each format in a real model process, against its own framework's answers."""

import importlib.util
import json
import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
import torch

from outsize import bundles
from outsize.serve.settings import Batching, Execution, Loading, ModelSettings
from outsize.tables import Embedding

WAIT = 60


class Scale(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.full((64,), 3.0))

    def forward(self, x, *, shift, twice=False):
        return x * self.weight[0] + shift * (2 if twice else 1), x.sum()


def save_pt2(version, *, example=True):
    free = {"x": {0: torch.export.Dim.AUTO}, "twice": None, "shift": None}
    keywords = {"twice": True, "shift": torch.ones(1)}
    exported = torch.export.export(Scale(), (torch.ones(2),), keywords, dynamic_shapes=free)
    if not example:
        exported.example_inputs = None
    version.mkdir(parents=True)
    torch.export.save(exported, version / "model.pt2")
    return version / "model.pt2"


@pytest.mark.parametrize("example", [True, False])
def test_a_plain_pt2_takes_the_arguments_of_its_forward(tmp_path, start_server, example):
    save_pt2(tmp_path / "1", example=example)
    server = start_server({"m": tmp_path})
    for x in ([1], [1, 2, 3]):
        outputs = {"output_0": [3 * value + 20 for value in x], "output_1": sum(x)}
        reply = server.json("m:predict", {"inputs": {"shift": [10], "x": x}})
        assert reply == (200, {"outputs": outputs})


def test_a_pt2_that_is_cut_short_flipped_or_foreign_never_serves(tmp_path, start_server):
    whole = save_pt2(tmp_path / "m" / "1").read_bytes()
    weights = np.full(64, 3, np.float32).tobytes()
    assert weights in whole
    for version, data in {2: whole[:-100], 3: whole.replace(weights, bytes(256)), 4: b""}.items():
        (tmp_path / "m" / str(version)).mkdir()
        (tmp_path / "m" / str(version) / "model.pt2").write_bytes(data)
    with zipfile.ZipFile(tmp_path / "m/4/model.pt2", "w") as archive:
        archive.writestr("data.pkl", "")
    (tmp_path / "m/5").mkdir()
    server = start_server({"m": tmp_path / "m"})
    assert server.states()[1] == "AVAILABLE"
    for version, words in {
        2: "not a whole",
        3: "checksum",
        4: "torch.export.save",
        5: "none of",
    }.items():
        assert words in server.failure("m", version)[1]


def test_an_output_that_is_a_python_number_is_not_dropped(tmp_path, start_server):
    class Counting(torch.nn.Module):
        def forward(self, x):
            return {"y": x + 1, "rows": x.shape[0], "rate": 0.1, "none": None}

    bundles.save(Counting(), (torch.ones(2),), tmp_path)
    reply = start_server({"m": tmp_path}).json("m:predict", {"inputs": [1, 2, 3]})
    assert reply == (200, {"outputs": {"y": [2, 3, 4], "rows": 3, "rate": 0.1}})


def mappers(path):
    """The processes that have mapped a file."""
    found = []
    for maps in Path("/proc").glob("[0-9]*/maps"):
        try:
            found += [maps.parent.name] * (str(path) in maps.read_text())
        except OSError:
            continue
    return found


def test_instances_map_one_table_until_a_whole_successor_arrives(tmp_path, start_server, stage):
    saved = bundles.save(torch.nn.Embedding(5, 4096), (torch.tensor([1, 2]),), tmp_path / "saved")
    first, table = shutil.copytree(saved, tmp_path / "1"), "tables/0.safetensors"
    server = start_server([ModelSettings("m", tmp_path, execution=Execution(instances=2))])
    second = shutil.copytree(first, tmp_path / "2")
    (second / table).write_bytes(b"")
    server.refresh()
    code, message = server.failure("m", 2)
    assert (code, f"{table} has 0 bytes" in message) == ("DATA_LOSS", True)
    assert server.json("m:predict", {"instances": [5]})[0] == 400
    assert len(mappers(first / table)) == 2
    shutil.copy(first / table, second / table)
    server.refresh()
    stage.until(lambda: server.states()[1] == "END")
    assert (len(mappers(first / table)), len(mappers(second / table))) == (0, 2)


def test_a_table_that_is_written_over_is_never_served_with_the_old_weights(
    tmp_path, start_server, stage
):
    def save(value):
        table = torch.nn.Embedding.from_pretrained(torch.full((5, 4096), value))
        model = torch.nn.Sequential(table, torch.nn.Linear(4096, 1, bias=False))
        torch.nn.init.constant_(model[1].weight, value / 4096)
        return bundles.save(model, (torch.tensor([1, 2]),), tmp_path / "saved")

    def ask():
        return server.json("m:predict", {"instances": [1]})

    served, newer = shutil.copytree(save(2.0), tmp_path / "1"), save(3.0)
    server = start_server({"m": tmp_path})
    assert ask() == (200, {"predictions": [[4]]})
    shutil.copyfile(newer / "tables/0.safetensors", served / "tables/0.safetensors")
    assert ask()[0] == 503
    shutil.copytree(newer, served, dirs_exist_ok=True)
    stage.until(lambda: server.refresh() or ask()[0] != 503)
    assert ask() == (200, {"predictions": [[9]]})


def test_damage_to_a_table_on_disk_fails_only_the_requests_that_read_it(tmp_path, start_server):
    table, rows = Embedding(10**9, 8, path=tmp_path / "table"), torch.arange(30_000)
    table.put(rows, rows.float()[:, None].expand(-1, 8))
    folder = bundles.save(table, (torch.tensor([0, 1]),), tmp_path / "m", independent_rows=True)
    server = start_server({"m": tmp_path / "m"})
    [path] = folder.glob("segments/*.rows")
    with path.open("r+b") as file:
        file.seek(path.read_bytes().index(np.full(8, 20_000, np.float32).tobytes()))
        file.write(b"\x01")
    for _ in range(2):
        status, reply = server.json("m:predict", {"instances": [20_000]})
        assert (status, f"{path} is damaged" in reply["error"]) == (500, True)
        assert server.json("m:predict", {"instances": [7]}) == (200, {"predictions": [[7] * 8]})
    metrics = server.text("/monitoring/prometheus/metrics")[1]
    assert 'request_count{model_name="m",status="DATA_LOSS"} 2.0' in metrics
    assert 'outsize_restart_count{model_name="m"} 0.0' in metrics


def save_onnx(version):
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 20]>
        m (float[N, 2] x, string[N] word) => (float[N, 2] y, string[N] echo_bytes, string[N] both) {
            y = Add(x, x)
            echo_bytes = Identity(word)
            both = StringConcat(word, word)
        }""")
    version.mkdir(parents=True)
    onnx.save(model, version / "model.onnx")


def test_onnx(tmp_path, start_server):
    save_onnx(tmp_path / "1")
    (tmp_path / "2").mkdir()
    (tmp_path / "2/model.onnx").write_bytes((tmp_path / "1/model.onnx").read_bytes()[:-9])
    server = start_server({"m": tmp_path})
    assert server.failure("m", 2)[0] == "DATA_LOSS"
    row = {"y": [2.0, 4.0], "echo_bytes": {"b64": "w6k="}, "both": "éé"}
    for word in ("é", {"b64": "w6k="}):
        reply = server.json("m:predict", {"instances": [{"x": [1, 2], "word": word}]})
        assert reply == (200, {"predictions": [row]})
    for word in (1, {"b64": "/w=="}):
        assert server.json("m:predict", {"instances": [{"x": [1, 2], "word": word}]})[0] == 400


def write_onnx(version, graph):
    header = '<ir_version: 9, opset_import: ["" : 20, "ai.onnx.ml" : 1]> m '
    version.mkdir(parents=True)
    onnx.save(onnx.parser.parse_model(header + graph), version / "model.onnx")


def test_an_onnx_input_with_a_default_may_be_given_or_left_out(tmp_path, start_server, tfs):
    graph = (
        "(float[N] x, float[1] scale) => (float[N] y) <float[1] scale = {3}> {y = Mul(x, scale)}"
    )
    write_onnx(tmp_path / "1", graph)
    server = start_server({"m": tmp_path}, batching=Batching())
    assert server.json("m:predict", {"instances": [2]})[1] == {"predictions": [6]}
    assert server.json("m:predict", {"instances": [{"x": 2, "scale": 5}]})[1]["predictions"] == [10]
    assert server.json("m:predict", {"inputs": {"x": [2], "scale": [5]}})[1] == {"outputs": [10]}
    assert server.json("m:predict", {"instances": [{"x": 2}, {"x": 2, "scale": 5}]})[0] == 400
    given = {"x": [2.0], "scale": [5.0]}
    tensors = [{"name": k, "shape": [1], "datatype": "FP32", "data": v} for k, v in given.items()]
    assert server.json("/v2/models/m/infer", {"inputs": tensors})[1]["outputs"][0]["data"] == [10]
    reply = tfs.Prediction(server.channel).Predict(tfs.request(given), WAIT)
    assert reply.outputs["y"].float_val == [10]


def test_onnx_outputs_that_are_maps_or_sequences_are_served(tmp_path, start_server):
    graph = """(float[N, 2] x) => (seq(map(string, float)) p, seq(float[2]) rows) {
        p = ai.onnx.ml.ZipMap <classlabels_strings = ["spam", "ham"]> (x)
        rows = SplitToSequence <keepdims = 0> (x)
    }"""
    write_onnx(tmp_path / "1", graph)
    sent = [[1, 2], [3, 4]]
    _, reply = start_server({"m": tmp_path}).json("m:predict", {"instances": sent})
    for row, x in zip(reply["predictions"], sent, strict=True):
        assert dict(zip(row["p.keys"], row["p"], strict=True)) == {"spam": x[0], "ham": x[1]}
        assert row["rows"] == x


def test_a_version_that_fails_where_the_served_one_answers_does_not_displace_it(
    tmp_path, start_server
):
    def write(version, size):
        graph = f"(float[N] x) => (float[M] y) <int64[1] s = {{{size}}}> {{y = Reshape(x, s)}}"
        write_onnx(tmp_path / str(version), graph)

    write(1, -1)
    server = start_server({"m": tmp_path})
    write(2, 7)
    server.refresh()
    assert "it fails on requests that version 1 answers" in server.failure("m", 2)[1]
    assert server.json("m:predict", {"inputs": [0] * 5})[0] == 200
    write(3, 5)
    server.refresh()
    assert server.states()[3] == "AVAILABLE", "it refuses made-up inputs, but answers real ones"
    assert server.json("m:predict", {"inputs": [0] * 5})[0] == 200
    write(4, 7)
    server.refresh()
    assert server.failure("m", 4)[0] == "FAILED_PRECONDITION"


def test_a_replacement_with_the_same_sizes_and_times_is_seen(tmp_path, start_server):
    for name, operator in (("1", "Add"), ("next", "Mul")):
        write_onnx(tmp_path / name, f"(float[N] x) => (float[N] y) {{y = {operator}(x, x)}}")
        os.utime(tmp_path / name / "model.onnx", (0, 0))
    server = start_server({"m": tmp_path})
    (tmp_path / "next/model.onnx").replace(tmp_path / "1/model.onnx")
    server.refresh()
    assert server.json("m:predict", {"inputs": [3]}) == (200, {"outputs": [9]})


def test_a_saved_model_that_cannot_answer_displaces_nothing(tmp_path, start_server, tfs):
    tf = tfs.tf
    model = tf.keras.Sequential(
        [tf.keras.Input((2,)), tf.keras.layers.Dense(1, kernel_initializer="ones")]
    )
    model.export(tmp_path / "1", verbose=False)
    tf.saved_model.save(model, tmp_path / "2")
    server = start_server({"m": tmp_path})
    assert "model.export()" in server.failure("m", 2)[1]
    spec = [tf.TensorSpec([None], tf.float32, "x")]
    ragged = tf.function(lambda x: {"y": tf.RaggedTensor.from_row_lengths(x, [1])}, spec)
    signatures = {"serving_default": ragged, "other": tf.function(lambda x: {"y": x}, spec)}
    tf.saved_model.save(tf.Module(), tmp_path / "3", signatures)
    server.refresh()
    assert "no signature of dense tensors" in server.failure("m", 3)[1]
    assert server.json("m:predict", {"instances": [[1, 2]]}) == (200, {"predictions": [[3]]})


def test_a_tf1_variable_is_an_output_and_an_absent_operator_is_named(tmp_path, start_server, tfs):
    v1 = tfs.tf.compat.v1
    with v1.Graph().as_default(), v1.Session() as session:
        total, step = v1.Variable(1.0, use_resource=False), v1.placeholder("float32", [])
        session.run(total.initializer)
        outputs = {"total": v1.assign_add(total, step)}
        v1.saved_model.simple_save(session, str(tmp_path / "1"), {"step": step}, outputs)
    graph = shutil.copytree(tmp_path / "1", tmp_path / "2") / "saved_model.pb"
    graph.write_bytes(graph.read_bytes().replace(b"AssignAdd", b"AssignOdd"))
    server = start_server({"m": tmp_path})
    assert "operators that TensorFlow lacks: AssignOdd" in server.failure("m", 2)[1]
    assert server.json("m:predict", {"inputs": 2}) == (200, {"outputs": 3})


def test_tensorflow_texts_operators_are_served_where_it_is_installed(tmp_path, start_server, tfs):
    tf, text = tfs.tf, pytest.importorskip("tensorflow_text")
    fold = tf.function(lambda x: {"y": text.case_fold_utf8(x)}, [tf.TensorSpec([None], tf.string)])
    tf.saved_model.save(tf.Module(), tmp_path / "1", fold)
    reply = start_server({"m": tmp_path}).json("m:predict", {"instances": ["Straße"]})
    assert reply == (200, {"predictions": ["strasse"]})


def test_a_missing_extra_is_named(tmp_path, start_server, monkeypatch):
    save_onnx(tmp_path / "1")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    code, message = start_server({"m": tmp_path}).failure("m")
    assert (code, 'its "onnx" extra' in message) == ("FAILED_PRECONDITION", True)


def test_a_tf2_saved_model_with_a_classifier(tmp_path, start_server, tfs):
    tf, module = tfs.tf, tfs.tf.Module()
    module.gain = tf.Variable(3.0)

    @tf.function(input_signature=[tf.TensorSpec([None], tf.float32, "x")])
    def predict(x):
        return {"y": x * module.gain, "word": tf.constant("one")}

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, "inputs")])
    def classify(inputs):
        features = {
            name: tf.io.FixedLenFeature([1], getattr(tf, name)) for name in ("float32", "string")
        }
        parsed = tf.io.parse_example(inputs, features)
        return {"classes": parsed["string"], "scores": parsed["float32"] * module.gain}

    one = tf.constant(1.0)

    @tf.function(input_signature=[tf.TensorSpec(None, tf.float32, name) for name in "ab"])
    def add(a, b=one):
        return {"sum": a + b}

    @tf.function(input_signature=[tf.TensorSpec([None], tf.float32, "x")])
    def ragged(x):
        return {"y": tf.RaggedTensor.from_row_lengths(x, [tf.size(x)])}

    signatures = {"serving_default": predict, "c": classify, "add": add, "ragged": ragged}
    tf.saved_model.save(module, tmp_path / "1", signatures)
    shutil.copytree(tmp_path / "1", tmp_path / "2", ignore=shutil.ignore_patterns("*.data-*"))
    shutil.copytree(tmp_path / "1", tmp_path / "3", ignore=shutil.ignore_patterns("variables"))
    server = start_server({"m": tmp_path})
    assert server.failure("m", 2)[0] == server.failure("m", 3)[0] == "DATA_LOSS"
    assert server.json("m:predict", {"inputs": [1, 2]})[1] == {
        "outputs": {"word": "one", "y": [3, 6]}
    }
    for inputs, total in (({"a": [2]}, 3), ({"a": [2], "b": [5]}, 7)):
        reply = server.json("m:predict", {"signature_name": "add", "inputs": inputs})
        assert reply == (200, {"outputs": [total]})
    stub = tfs.Prediction(server.channel)
    stray = tfs.request({"a": [2.0], "c": [1.0]}, signature_name="add")
    assert 'no input "c"' in stub.Predict.future(stray, WAIT).exception().details()
    asked = tfs.get_model_metadata.GetModelMetadataRequest(
        model_spec={"name": "m"}, metadata_field=["signature_def"]
    )
    described = tfs.get_model_metadata.SignatureDefMap()
    stub.GetModelMetadata(asked, WAIT).metadata["signature_def"].Unpack(described)
    assert described.signature_def.keys() == signatures.keys() - {"ragged"}
    assert tf.make_ndarray(described.signature_def["add"].defaults["b"]) == 1
    body = {"signature_name": "c", "context": {"string": "cat"}}
    body["examples"] = [{"float32": 1.0}, {"float32": [2.0], "string": "dog"}]
    assert server.json("m:classify", body) == (200, {"results": [[["cat", 3]], [["dog", 6]]]})
    assert server.json("m:classify", body | {"examples": [{"float32": 1}]})[0] == 400
    assert server.json("m:regress", body)[0] == 400
    unnamed = server.json("m:classify", {"examples": body["examples"]})[1]["error"]
    assert unnamed.endswith("Set signature_name to one of c.")
    assert start_server({"m": tmp_path}, check_methods=True).json("m:classify", body)[0] == 400
    untagged = start_server({"m": tmp_path}, loading=Loading(tags=("gpu",)))
    assert "gpu" in untagged.failure("m")[1]


@pytest.fixture(scope="module")
def upstream(real_data, new_server):
    names = {"default": "half_plus_two_cpu", "two": "half_plus_two_2_versions"}
    names["three"] = "half_plus_three"
    with new_server({k: real_data / "tf-serving" / v for k, v in names.items()}) as server:
        yield server


def test_tensorflow_servings_own_models_over_rest(upstream, real_data):
    for name, y in (
        ("default", "2.5, 3.0, 4.5"),
        ("two", "2.5, 3.0, 4.5"),
        ("three", "3.5, 4.0, 5.5"),
    ):
        reply = upstream.text(f"{name}:predict", {"instances": [1.0, 2, 5]})
        assert reply == (200, f'{{"predictions": [{y}]}}')
    assert upstream.states("two") == {124: "AVAILABLE"}
    for verb, signature, results in (
        ("regress", "regress_x_to_y", [3]),
        ("regress", "regress_x_to_y2", [4]),
        ("classify", "classify_x_to_y", [[["", 3]]]),
    ):
        body = {"signature_name": signature, "examples": [{"x": 2.0}]}
        assert upstream.json(f"default:{verb}", body) == (200, {"results": results})
    theirs = (real_data / "tf-serving/half_plus_two_cpu_metadata.json").read_text()
    assert upstream.json("default/metadata") == (200, json.loads(theirs))


def test_tensorflow_servings_own_models_over_grpc(upstream, tfs, refused):
    stub = tfs.Prediction(upstream.channel)
    reply = stub.Predict(tfs.request({"x": [1.0, 2.0, 5.0]}, name="default"), WAIT)
    assert (reply.outputs["y"].float_val, reply.model_spec.version.value) == ([2.5, 3, 4.5], 123)

    example = {"features": {"feature": {"x": {"float_list": {"value": [2]}}}}}
    given = {"example_list": {"examples": [example]}}
    regress, classify = (
        {"name": "default", "signature_name": f"{verb}_x_to_y"} for verb in ("regress", "classify")
    )
    regressed = stub.Regress(tfs.regression.RegressionRequest(model_spec=regress, input=given))
    request = tfs.classification.ClassificationRequest(model_spec=classify, input=given)
    classified = stub.Classify(request)
    assert regressed.result.regressions[0].value == 3
    assert classified.result.classifications[0].classes[0].score == 3
    request.ClearField("input")
    assert refused(stub.Classify, request) == ("INVALID_ARGUMENT", "there are no examples.")

    tasks = [
        {"model_spec": regress, "method_name": "tensorflow/serving/regress"},
        {"model_spec": classify, "method_name": "tensorflow/serving/classify"},
    ]
    given = {"example_list_with_context": {"examples": [{}], "context": example}}
    both = stub.MultiInference(
        tfs.inference.MultiInferenceRequest(tasks=tasks, input=given)
    ).results
    assert (both[0].regression_result, both[0].model_spec) == (
        regressed.result,
        regressed.model_spec,
    )
    assert both[1].classification_result == classified.result


def test_a_warm_up_file_is_replayed_and_can_fail_the_load(stage, tfs):
    def write(version, *inputs):
        path = stage.write(version, version) / "assets.extra/tf_serving_warmup_requests"
        path.parent.mkdir()
        with tfs.tf.io.TFRecordWriter(str(path)) as writer:
            for x in inputs:
                log = {"request": tfs.request({"x": np.array([x])})}
                writer.write(tfs.prediction_log.PredictionLog(predict_log=log).SerializeToString())
        return path

    write(1, 5, 6)
    server = stage.start(loading=Loading(warmup_rounds=2))
    assert stage.calls() == [[5], [5], [6], [6]]
    write(2, stage.REFUSED)
    cut = write(3, 7)
    cut.write_bytes(cut.read_bytes()[:-1])
    write(4, *[7] * 1001)
    server.refresh()
    assert server.failure("m", 2) == ("INVALID_ARGUMENT", "the warm-up file fails: refused [-3]")
    assert "cut short" in server.failure("m", 3)[1]
    assert "over 1000 records" in server.failure("m", 4)[1]
    assert stage.predict() == 1
    assert stage.start(loading=Loading(warmup_rounds=0)).states() == {4: "AVAILABLE"}
