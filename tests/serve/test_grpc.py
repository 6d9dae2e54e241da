"""TensorFlow Serving's gRPC services and gRPC's health service, with their own clients."""

import grpc
import ml_dtypes
import numpy as np
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from outsize.serve.codecs import predict_proto
from outsize.serve.codes import ServingError
from outsize.serve.servable import DTYPES
from outsize.serve.settings import Policy

WAIT = 60


def test_predict_names_the_version_that_answered(stage, tfs):
    for number in (1, 2):
        stage.write(number, number)
    model = {"policy": Policy(None), "labels": {"stable": 1}}
    stub = tfs.Prediction(stage.start(model=model, allow_early_labels=True).channel)
    for spec, number in (({}, 2), ({"version": {"value": 1}}, 1), ({"version_label": "stable"}, 1)):
        for x in (np.array(3), np.array([[3, 4]]), np.arange(100_000)):
            reply = stub.Predict(tfs.request({"x": x}, **spec), WAIT)
            np.testing.assert_array_equal(tfs.tf.make_ndarray(reply.outputs["x"]), x * number)
            assert reply.outputs["x"].int64_val
            found = reply.model_spec
            assert (found.name, found.version.value) == ("m", number)
            assert found.signature_name == "serving_default"


def test_each_mistake_has_the_contracts_code(stage, tfs, refused):
    stage.write(1, 1)
    stub, x = tfs.Prediction(stage.start().channel), {"x": np.array([1])}
    for request, code, words in [
        (tfs.request(x, name="é\r\nb"), "NOT_FOUND", r'no model "é\r\nb"'),
        (tfs.request(x, version={"value": 0}), "NOT_FOUND", "no available version 0"),
        (tfs.request(x, version_label="other"), "INVALID_ARGUMENT", "no version label"),
        (tfs.request(x, signature_name="other"), "FAILED_PRECONDITION", "no signature"),
        (tfs.request({}), "INVALID_ARGUMENT", '"x" is missing'),
        (tfs.request(x | {"z": 1}), "INVALID_ARGUMENT", 'no input "z"'),
        (tfs.request({"x": [1.0]}), "INVALID_ARGUMENT", "float32 [1], but the model takes int64"),
        (tfs.request(x, ["y"]), "INVALID_ARGUMENT", 'no output "y"'),
        (tfs.request(x, ["x", "x"]), "INVALID_ARGUMENT", "twice"),
        (tfs.request({"x": np.array([stage.FAULTY])}), "INTERNAL", "Its log has the cause"),
    ]:
        got, message = refused(stub.Predict, request)
        assert (got, words in message) == (code, True), message


def test_a_call_that_is_cancelled_or_late_is_never_run(stage, tfs, refused):
    stage.write(1, 1)
    stub, request = tfs.Prediction(stage.start().channel), tfs.request({"x": np.array([7])})
    release = stage.occupy()
    call = stub.Predict.future(request)
    stage.until(stage.queued)
    call.cancel()
    stage.until(lambda: not stage.queued())
    call = stub.Predict.future(request, timeout=1)
    stage.until(lambda: stage.queued() or call.done())
    assert call.exception(WAIT).code() == grpc.StatusCode.DEADLINE_EXCEEDED
    stage.until(lambda: not stage.queued())
    release()
    assert (stage.predict(8), stage.calls()) == (8, [[8]])


def test_status_and_metadata(stage, tfs, refused):
    stage.write(1, 1)
    stage.write(2, "broken")
    channel = stage.start().channel
    request = tfs.get_model_status.GetModelStatusRequest(model_spec={"name": "m"})
    broken, good = tfs.Model(channel).GetModelStatus(request, WAIT).model_version_status
    assert (good.version, good.state, good.status.error_code) == (1, good.AVAILABLE, 0)
    assert (broken.version, broken.state, broken.status.error_code) == (2, broken.END, 2)

    request = tfs.get_model_metadata.GetModelMetadataRequest(model_spec={"name": "m"})
    assert refused(tfs.Prediction(channel).GetModelMetadata, request)[0] == "INVALID_ARGUMENT"
    request.metadata_field.append("signature_def")
    reply = tfs.Prediction(channel).GetModelMetadata(request, WAIT)
    signatures = tfs.get_model_metadata.SignatureDefMap()
    assert reply.metadata["signature_def"].Unpack(signatures)
    x = signatures.signature_def["sum"].inputs["x"]
    assert (x.dtype, x.tensor_shape.unknown_rank) == (tfs.tf.int64.as_datatype_enum, True)


@pytest.fixture
def reload(stage, tfs):
    def call(*configs):
        request = tfs.model_management.ReloadConfigRequest()
        request.config.model_config_list.SetInParent()
        for name, path, more in configs:
            request.config.model_config_list.config.add(name=name, base_path=str(path), **more)
        try:
            reply = tfs.Model(stage.server.channel).HandleReloadConfigRequest(request, WAIT)
        except grpc.RpcError as error:
            return error.code().name
        assert reply.status.error_code == 0
        return "OK"

    return call


def test_a_reload_replaces_the_whole_list_or_changes_nothing(stage, reload):
    stage.write(1, 1)
    stage.write(1, 5, model="other")
    stage.write(1, "broken", model="broken")
    stage.start(roots=(stage.folder,))
    other = ("other", stage.folder / "other", {"model_platform": "anything"})
    assert reload(other, other) == reload(("other", "other", {})) == "INVALID_ARGUMENT"
    assert (stage.predict(), stage.predict(model="other")[0]) == (1, 404)
    assert reload(other) == "OK"
    assert (stage.predict()[0], stage.predict(model="other")) == (404, 5)
    assert reload(("other", stage.folder / "broken", {})) == "UNKNOWN"
    assert stage.predict(model="other") == 5
    assert reload() == "OK"
    assert stage.server.json("/v1/models") == (200, {"models": []})


def test_a_reload_never_succeeds_while_the_old_weights_serve(stage, reload):
    stage.write(1, 1)
    stage.write(1, 5, model="other")
    stage.start(roots=(stage.folder,))
    assert reload(("m", stage.folder / "mistyped", {})) == "NOT_FOUND"
    assert reload(("new", stage.folder / "mistyped", {})) == "NOT_FOUND"
    assert stage.server.service.models["m"].settings.base_path == stage.base
    absent = {"model_version_policy": {"specific": {"versions": [2]}}}
    assert (reload(("m", stage.folder / "other", absent)), stage.predict()) == ("NOT_FOUND", 1)
    assert (reload(("m", stage.folder / "other", {})), stage.predict()) == ("OK", 5)
    (stage.folder / "other").rename(stage.folder / "unmounted")
    assert (reload(("m", stage.folder / "other", {})), stage.predict()) == ("OK", 5)


def test_a_reload_may_only_name_paths_under_the_operators_roots(stage, reload):
    stage.write(1, 1)
    outside = stage.write(1, 5, model="m2").parent
    (stage.base / "link").symlink_to(outside)
    stage.start()
    for path in (outside, stage.base / ".." / "m2", stage.base / "link", stage.folder):
        assert reload(("m", path, {})) == "PERMISSION_DENIED"
    assert reload(("renamed", stage.base, {})) == "OK"
    assert stage.predict(model="renamed") == 1


@pytest.mark.parametrize("is_early_allowed", [False, True])
def test_moving_a_label_takes_two_reloads(stage, reload, is_early_allowed):
    def serve(versions, **labels):
        policy = {"specific": {"versions": versions}}
        return reload(("m", stage.base, {"model_version_policy": policy, "version_labels": labels}))

    stage.write(1, 1)
    stage.start(allow_early_labels=is_early_allowed)
    stage.write(2, 2)
    assert serve([1], stable=1) == "OK"
    assert serve([1], stable=1, new=3) == ("OK" if is_early_allowed else "FAILED_PRECONDITION")
    assert serve([1, 2], stable=2) == "FAILED_PRECONDITION"
    assert serve([1, 2], stable=1) == serve([2], stable=2) == "OK"
    assert stage.predict(model="m/labels/stable") == 2


def test_health_turns_when_the_server_stops_and_calls_still_finish(stage, tfs, refused):
    stage.write(1, 2)
    server = stage.start()
    health = HealthStub(server.channel)
    for service in ("", "PredictionService", "inference.GRPCInferenceService"):
        reply = health.Check(HealthCheckRequest(service=service), WAIT)
        assert reply.status == HealthCheckResponse.SERVING
    assert refused(health.Check, HealthCheckRequest(service="other"))[0] == "NOT_FOUND"
    watch = health.Watch(HealthCheckRequest(), WAIT)
    assert next(watch).status == HealthCheckResponse.SERVING
    request = tfs.request({"x": np.array([stage.HELD])})
    call = tfs.Prediction(server.channel).Predict.future(request, WAIT)
    _, release = stage.held()
    server.begin_stopping()
    assert next(watch).status == HealthCheckResponse.NOT_SERVING
    release()
    assert call.result().outputs["x"].int64_val == [-2]


def test_a_unix_socket_and_packed_replies(stage, tfs):
    stage.write(1, 2)
    stage.start(network={"grpc_socket": stage.folder / "grpc", "tensor_content": True})
    with grpc.insecure_channel(f"unix:{stage.folder}/grpc") as channel:
        reply = tfs.Prediction(channel).Predict(tfs.request({"x": np.array([3])}), WAIT)
    assert reply.outputs["x"].tensor_content == np.array([6]).tobytes()


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_type_crosses_as_tensorflow_reads_and_writes_it(tfs, dtype):
    values = {"string": [b"", b"\xff\0", b"a" * 200], "bool": [True, False, True]}.get(dtype)
    whole = np.array(values or [1, 0, 100], DTYPES[dtype]).reshape(3, 1)
    for array in (whole, whole[2:], whole[:0], whole[2:, 0].reshape(())):
        request = tfs.request({"x": array})
        # TensorFlow's C++ packs every type, strings too.
        packed = tfs.tf.raw_ops.SerializeTensor(
            tensor=tfs.tf.constant(array, tfs.tf.as_dtype(dtype))
        )
        request.inputs["packed"].ParseFromString(packed.numpy())
        decoded = predict_proto.decode_request(request.SerializeToString(), 1000).inputs
        for as_content in (False, True):
            data = predict_proto.encode_reply(
                decoded, predict_proto.Answerer("", 1, ""), as_content
            )
            for tensor in tfs.predict.PredictResponse.FromString(data).outputs.values():
                np.testing.assert_array_equal(tfs.tf.make_ndarray(tensor), array, strict=True)


@pytest.mark.parametrize(
    ("fields", "wanted"),
    [
        ({"dtype": "DT_FLOAT", "float_val": [1, 2]}, np.float32([1, 2, 2])),
        ({"dtype": "DT_FLOAT"}, np.float32([0, 0, 0])),
        ({"dtype": "DT_UINT8", "tensor_content": b"\1\2\3"}, np.uint8([1, 2, 3])),
        ({"dtype": "DT_HALF", "half_val": [15360]}, np.float16([1, 1, 1])),
        ({"dtype": "DT_BFLOAT16", "half_val": [16256]}, np.ones(3, ml_dtypes.bfloat16)),
        (
            {"dtype": "DT_STRING", "string_val": [b"a", b"b\0"]},
            np.array([b"a", b"b\0", b"b\0"], object),
        ),
    ],
)
def test_short_lists_mean_what_they_do_to_tensorflow(tfs, fields, wanted):
    tensor = fields | {"tensor_shape": {"dim": [{"size": 3}]}}
    data = tfs.predict.PredictRequest(inputs={"x": tensor}).SerializeToString()
    decoded = predict_proto.decode_request(data, 1000).inputs["x"]
    np.testing.assert_array_equal(decoded, wanted, strict=True)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"dtype": "DT_INT8", "int_val": [1, 2, 3, 4]}, "4 values, but its shape takes 3"),
        ({"dtype": "DT_UINT8", "int_val": [9], "tensor_content": b"\1\2\3"}, "has both"),
        ({"dtype": "DT_FLOAT", "double_val": [1, 2, 3]}, "belong in float_val, not double_val"),
    ],
)
def test_values_that_tensorflow_would_drop_are_refused(tfs, fields, message):
    tensor = fields | {"tensor_shape": {"dim": [{"size": 3}]}}
    data = tfs.predict.PredictRequest(inputs={"x": tensor}).SerializeToString()
    with pytest.raises(ServingError, match=message):
        predict_proto.decode_request(data, 1000)
