"""Metrics by version, the access log, request logs and traces."""

import json
import os
import shutil
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import grpc
import numpy as np
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from outsize.serve.codes import ServingError
from outsize.serve.records import samples, spool
from outsize.serve.settings import ModelSettings, RequestLog

TOKEN = {"Authorization": "Bearer s3cret"}


def metric(server, name, *labels):
    text = server.text("/monitoring/prometheus/metrics")[1] + "\n"
    found = [s for family in text_string_to_metric_families(text) for s in family.samples]
    return {"/".join(s.labels[k] for k in labels): s.value for s in found if s.name == name}


def test_metrics_by_version_are_bounded_and_add_up(stage):
    stage.write(1, 1)
    server = stage.start()
    for version in range(1, 8):
        stage.write(version, version) if version > 1 else None
        server.refresh()
        assert [stage.predict() for _ in range(version)] == [version] * version
    assert stage.predict(stage.REFUSED)[0] == 400
    stage.until(lambda: len(metric(server, "outsize_version_available", "version")) == 5)
    counts = metric(server, "outsize_version_request_count", "version", "status")
    assert counts == {f"{n}/OK": n for n in range(3, 8)} | {"7/INVALID_ARGUMENT": 1}
    assert metric(server, "outsize_version_request_latency_count", "version")["6"] == 6
    available = metric(server, "outsize_version_available", "version")
    assert available == dict.fromkeys("3456", 0) | {"7": 1}
    assert metric(server, ":tensorflow:serving:request_count", "status")["OK"] == 28


def test_the_access_log_has_every_request_as_text_and_no_token(stage, tmp_path, tfs, refused):
    stage.write(3, 1)
    server = stage.start(access_log=tmp_path / "log", network={"token": b"s3cret"})
    assert server.json("m:predict?key=s3cret", {"inputs": [1]}, TOKEN)[0] == 200
    assert server.json("%73%33cret%0a%1b", headers={"Authorization": "Bearer wrong"})[0] == 401
    predict, request = tfs.Prediction(server.channel).Predict, tfs.request({"x": np.array([1])})
    predict(request, metadata=[("authorization", "Bearer s3cret")])
    assert refused(predict, request)[0] == "UNAUTHENTICATED"
    server.close()
    text = (tmp_path / "log").read_text()
    lines = [json.loads(line) for line in text.splitlines()]
    method = "/tensorflow.serving.PredictionService/Predict"
    assert [(each["path"], each["status"], each["model"], each["version"]) for each in lines] == [
        ("/v1/models/m:predict", 200, "m", 3),
        ("/v1/models/TOKEN\n\x1b", 401, None, None),
        (method, "OK", "m", 3),
        (method, "UNAUTHENTICATED", None, None),
    ]
    assert {each["client"] for each in lines} == {"127.0.0.1"}
    assert (lines[0]["bytes_in"], lines[0]["protocol"], lines[2]["protocol"]) == (
        15,
        "REST",
        "gRPC",
    )
    assert not any(secret in text for secret in ("s3cret", "wrong", "\x1b"))


def test_a_request_log_is_tensorflows_format_and_a_warm_up_file(stage, tmp_path, tfs):
    stage.write(1, 3)
    server = stage.start(model={"request_log": RequestLog(tmp_path / "logs/m", 1)})
    assert (stage.predict([4, 5]), stage.predict(stage.REFUSED)[0]) == ([12, 15], 400)
    elsewhere = ModelSettings("m", stage.base, request_log=RequestLog(tmp_path / "other", 1))
    with pytest.raises(ServingError, match="not a filename_prefix that the operator has named"):
        server.begin(server.service.reload([elsewhere])).result()
    server.close()
    (file,) = (tmp_path / "logs").iterdir()
    (record,) = tfs.tf.data.TFRecordDataset(str(file)).as_numpy_iterator()
    logged = tfs.prediction_log.PredictionLog.FromString(record)
    assert logged.log_metadata.model_spec.version.value == 1
    assert tfs.tf.make_ndarray(logged.predict_log.request.inputs["x"]).tolist() == [4, 5]
    assert logged.predict_log.response.outputs["x"].int64_val == [12, 15]
    (extra := stage.base / "1/assets.extra").mkdir()
    shutil.copy(file, extra / "tf_serving_warmup_requests")
    stage.start()
    assert stage.calls()[-1] == [4, 5]


def test_requests_are_sampled_at_the_rate(stage, tmp_path, tfs, monkeypatch):
    monkeypatch.setattr(samples.random, "random", iter([0.1, 0.3, 0.2, 0.9]).__next__)
    stage.write(1, 1)
    server = stage.start(model={"request_log": RequestLog(tmp_path / "m", 0.25)})
    assert [stage.predict(x) for x in range(4)] == [0, 1, 2, 3]
    server.close()
    records = tfs.tf.data.TFRecordDataset(list(map(str, tmp_path.iterdir()))).as_numpy_iterator()
    logs = [tfs.prediction_log.PredictionLog.FromString(each).predict_log for each in records]
    assert [each.response.outputs["x"].int64_val for each in logs] == [[0], [2]]


def test_raw_values_are_logged_as_a_grpc_client_would_send_them():
    cells = np.array([7, 2.5, None, b"a", True], object)
    assert samples._as_tensor(cells).tolist() == [b"7", b"2.5", b"", b"a", b"true"]
    lists = np.array([[1, b"b"], []], object)
    assert samples._as_tensor(lists).tolist() == [[b"1", b"b"], [b"", b""]]


@pytest.mark.parametrize("disk", ["full", "hung"])
def test_a_bad_log_disk_fails_no_request(stage, tmp_path, monkeypatch, caplog, disk):
    monkeypatch.setattr(spool, "_WAITING_BYTES", 2000)
    monkeypatch.setattr(spool, "_CLOSING_SECONDS", 0.1)
    os.mkfifo(pipe := tmp_path / "pipe")  # With no reader, opening it never returns.
    (tmp_path / "file").touch()
    stage.write(1, 2)
    server = stage.start(
        access_log=pipe if disk == "hung" else Path("/dev/full"),
        model={"request_log": RequestLog(tmp_path / "file/m", 1)},
    )
    assert [stage.predict(x) for x in range(20)] == list(range(0, 40, 2))
    stage.until(lambda: all(metric(server, "outsize_log_dropped_count", "log").values()))
    server.close()
    assert caplog.text.count("the access log is losing records") == 1
    os.close(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK))


def test_a_file_is_left_whole_and_follows_rotation(tmp_path, monkeypatch):
    def write_a_little(descriptor, data):
        if data[0] != ord("b"):
            raise OSError("full")
        return write(descriptor, data[:1])

    file, write = spool.File(lambda: tmp_path / "log"), os.write
    file.append(b"a\n")
    with monkeypatch.context() as patch:
        patch.setattr(os, "write", write_a_little)
        with pytest.raises(OSError, match="full"):
            file.append(b"bb\n")
    (tmp_path / "log").rename(tmp_path / "old")
    file.append(b"c\n")
    file.close()
    assert [(tmp_path / name).read_text() for name in ("old", "log")] == ["a\n", "c\n"]


def test_traces_continue_the_clients_and_reach_a_collector(stage, monkeypatch, tfs):
    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()

    bodies, trace, parent = [], "ab" * 16, "cd" * 8
    for name in [name for name in os.environ if "OTEL" in name or "PROXY" in name.upper()]:
        monkeypatch.delenv(name)
    with HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv(
            "OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{collector.server_port}"
        )
        stage.write(1, 1)
        server, before = stage.start(tracing=True, network={"token": b"s3cret"}), time.time_ns()
        headers = TOKEN | {"traceparent": f"00-{trace}-{parent}-01"}
        assert server.json("m:predict", {"inputs": [1]}, headers)[0] == 200
        with pytest.raises(grpc.RpcError):
            tfs.Prediction(server.channel).Predict(
                tfs.request({"x": np.array([stage.FAULTY])}),
                metadata=[("authorization", "Bearer s3cret"), ("traceparent", "nonsense")],
            )
        server.close()
        collector.shutdown()
    sent = ExportTraceServiceRequest.FromString(b"".join(bodies))
    inner, rest, _, rpc = (s for each in sent.resource_spans for s in each.scope_spans[0].spans)
    assert (rest.trace_id.hex(), rest.parent_span_id.hex(), rest.name) == (trace, parent, "POST")
    assert (inner.name, inner.parent_span_id) == ("predict", rest.span_id)
    assert before < rest.start_time_unix_nano < inner.start_time_unix_nano < rest.end_time_unix_nano
    assert {each.key: each.value.string_value for each in rest.attributes}["outsize.model"] == "m"
    assert (rpc.name, rpc.status.code) == ("tensorflow.serving.PredictionService/Predict", 2)
    assert b"s3cret" not in b"".join(bodies)
