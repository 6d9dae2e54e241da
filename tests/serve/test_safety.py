"""Limits, TLS, the token, and clients' text in metrics."""

import contextlib
import gzip
import http.client
import json
import socket
import ssl
import threading
import urllib.parse

import grpc
import numpy as np
import pytest
import trustme
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub
from prometheus_client.parser import text_string_to_metric_families

from outsize.serve.config import read_ssl_config
from outsize.serve.settings import Tls

WAIT = 60
METRICS = "/monitoring/prometheus/metrics"
PREDICT = "/tensorflow.serving.PredictionService/Predict"
POST = b"POST /v1/models/m:predict HTTP/1.1\r\n"


@pytest.fixture(autouse=True)
def doubler(stage):
    stage.write(1, 2)


def exchange(server, *pieces):
    """All that the server says before it closes the connection."""
    with socket.create_connection(server.address, WAIT) as client:
        for piece in pieces:
            client.sendall(piece)
        return b"".join(iter(lambda: client.recv(65536), b"")).decode()


def post(x, *headers):
    body = b'{"inputs": [%d]}' % x
    return POST + b"".join(headers) + b"Content-Length: %d\r\n\r\n%s" % (len(body), body)


def test_pipelined_requests_are_answered_in_order_up_to_a_bad_one(stage):
    said = exchange(stage.start(), b"".join(map(post, range(50))) + b"nonsense\r\n\r\n" + post(99))
    *answers, last = (reply.partition("\r\n\r\n")[2] for reply in said.split("HTTP/1.1 ")[1:])
    assert list(map(json.loads, answers)) == [{"outputs": [2 * x]} for x in range(50)]
    assert "not valid HTTP" in last


def test_any_number_of_pipelined_requests_may_offer_an_upgrade(stage):
    offer = b"GET /v2 HTTP/1.1\r\nConnection: upgrade\r\nUpgrade: h2c\r\n\r\n"
    said = exchange(stage.start(), offer * 1000 + post(4, b"Connection: close\r\n"))
    assert said.count("200 OK") == 1001
    assert said.endswith('{"outputs": [8]}\n')


def test_a_request_may_name_its_whole_url(stage):
    request = post(4, b"Connection: close\r\n").replace(b"/v1", b"http://localhost:8501/v1")
    assert exchange(stage.start(), request).endswith('{"outputs": [8]}\n')


def test_a_request_may_arrive_a_byte_at_a_time(stage):
    request = post(4, b"Connection: close\r\n")
    said = exchange(stage.start(), *(bytes([byte]) for byte in request))
    assert said.endswith('{"outputs": [8]}\n')


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (POST + b"Content-Length: 99999999999\r\nExpect: 100-continue\r\n\r\n", 413),
        (POST + b"Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n", 400),
        (POST + b"Content-Length: -1\r\n\r\n", 400),
        (POST + b"A: " + b"a" * 1_000_000, 431),
        (POST + b"A: a\r\n" * 20_000 + b"\r\n", 431),
        (POST + b"Transfer-Encoding: chunked\r\n\r\n0\r\nA: " + b"a" * 1_000_000, 431),
        (b"GET /" + b"a" * 70_000 + b" HTTP/1.1\r\n\r\n", 431),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_bad_http_is_refused_with_a_reason(stage, sent, status):
    head, _, body = exchange(stage.start(), sent).partition("\r\n\r\n")
    assert head.startswith(f"HTTP/1.1 {status} ")
    assert json.loads(body)["error"]
    assert stage.predict() == 2


def test_slow_senders_are_cut_off(stage, refused):
    server = stage.start(limits={"read_seconds": 0.2})
    assert exchange(server) == ""
    for start in (POST, post(1)[:-1]):
        assert "408 Request Timeout" in exchange(server, start)
    silence = threading.Event()
    never = iter(lambda: silence.wait(WAIT), True)
    code, message = refused(server.channel.stream_unary(PREDICT), never)
    silence.set()
    assert (code, message) == ("DEADLINE_EXCEEDED", "the request did not arrive within 0.2 s.")


def test_a_client_that_takes_no_replies_is_cut_off(stage):
    server = stage.start(limits={"read_seconds": 0.2})
    with socket.create_connection(server.address, WAIT) as client, pytest.raises(ConnectionError):
        stage.until(lambda: client.sendall(b"GET %s HTTP/1.1\r\n\r\n" % METRICS.encode() * 2000))


def test_connections_are_limited_on_each_port(stage, refused):
    server = stage.start(limits={"connections": 2})
    with server.connect() as one, server.connect() as two:
        for connection in (one, two):
            connection.request("GET", "/v2")
            assert connection.getresponse().status == 200
        assert stage.predict() == (503, "the server is at its --max_connections.")
    stage.until(lambda: stage.predict() == 2)
    with contextlib.ExitStack() as stack:
        apart = [("grpc.use_local_subchannel_pool", 1)]
        channels = [grpc.insecure_channel(server.target, apart) for _ in range(3)]
        *admitted, surplus = (HealthStub(stack.enter_context(channel)) for channel in channels)
        for stub in admitted:
            stub.Check(HealthCheckRequest(), WAIT)
        assert refused(surplus.Check, HealthCheckRequest())[0] == "UNAVAILABLE"


def test_bodies_that_are_waiting_share_one_budget(stage, refused):
    server = stage.start(limits={"body_bytes": 1000, "queued_bytes": 1000})
    release = stage.occupy()
    first, _ = stage.enqueue(1, 1, filler=" " * 800)
    full = "the server is at its --max_queued_bytes."
    assert stage.predict(filler=" " * 800) == (503, full)
    packed = gzip.compress(b" " * 800), {"Content-Encoding": "gzip"}
    assert server.json("m:predict", *packed) == (503, {"error": full})
    assert refused(server.channel.unary_unary(PREDICT), bytes(800)) == ("UNAVAILABLE", full)
    release()
    assert first.result(WAIT) == stage.predict(filler=" " * 800) == 2


def test_a_slow_model_leaves_some_of_that_budget_to_the_others(stage, tfs, refused):
    stage.write(1, 5, model="other")
    server = stage.start("other", limits={"body_bytes": 1000, "queued_bytes": 2000})
    filler, full = " " * 800, "the model is at its share of --max_queued_bytes. Try later."
    for _ in range(2):  # The share comes back.
        release = stage.occupy()
        (first,) = stage.enqueue(1, filler=filler)
        assert stage.predict(filler=filler) == (503, full)
        request = tfs.request({"x": np.arange(100)})
        assert refused(tfs.Prediction(server.channel).Predict, request) == ("UNAVAILABLE", full)
        assert stage.predict(model="other", filler=filler) == 5
        release()
        assert first.result(WAIT) == 2


def test_json_depth_counts_brackets_outside_strings(stage):
    stage.start(limits={"json_depth": 4})
    assert stage.predict([[[1]]], note='[[[[\\"[[[[\\') == [[[2]]]
    assert stage.predict([[[[1]]]]) == (
        400,
        "the request body is nested too deeply: --max_json_depth is 4.",
    )


@pytest.mark.parametrize("shape", [[126], [2**62, 2**62], [0, 2**40]])
def test_a_declared_size_is_checked_before_anything_is_allocated(stage, tfs, refused, shape):
    server = stage.start(limits={"body_bytes": 1000})
    tensor = {"dtype": "DT_INT64", "tensor_shape": {"dim": [{"size": size} for size in shape]}}
    request = tfs.predict.PredictRequest(model_spec={"name": "m"}, inputs={"x": tensor})
    code, message = refused(tfs.Prediction(server.channel).Predict, request)
    assert (code, "--max_request_bytes" in message) == ("RESOURCE_EXHAUSTED", True)
    x = {"name": "x", "datatype": "INT64", "shape": shape, "data": []}
    assert server.json("/v2/models/m/infer", {"inputs": [x]})[0] == 413


def test_an_oversized_grpc_message_is_refused_by_name(stage, refused):
    server = stage.start(limits={"body_bytes": 1000})
    assert refused(server.channel.unary_unary(PREDICT), bytes(1001))[0] == "RESOURCE_EXHAUSTED"


def test_the_token_guards_everything_but_probes(stage, tfs, refused):
    server = stage.start(network={"token": b"s3cret"})
    stub, request = tfs.Prediction(server.channel), tfs.request({"x": np.array([1])})
    for given in ("", "s3cret", "Bearer s3cre", "Bearer s3crett", "Basic s3cret"):
        for path in ("m", "/v1/models", "/v2", METRICS):
            assert server.json(path, headers={"Authorization": given})[0] == 401
        code, _ = refused(stub.Predict, request, metadata=[("authorization", given)])
        assert code == "UNAUTHENTICATED"
    reload = tfs.Model(server.channel).HandleReloadConfigRequest
    assert refused(reload, tfs.model_management.ReloadConfigRequest())[0] == "UNAUTHENTICATED"
    assert server.json("m:predict", {"inputs": [1]}, {"Authorization": "bearer s3cret"})[0] == 200
    assert stub.Predict(request, WAIT, metadata=[("authorization", "Bearer s3cret")]).outputs
    assert server.json("/v2/health/ready")[0] == 200
    assert HealthStub(server.channel).Check(HealthCheckRequest(), WAIT).status


@pytest.mark.parametrize("start", [b"GET /v2/health/live", b"OPTIONS /"])
def test_no_body_is_held_for_a_client_without_the_token(stage, start):
    server = stage.start(network={"token": b"s3cret", "cors": True})
    head = start + b" HTTP/1.1\r\nConnection: close\r\n%s\r\n\r\n"
    assert "200 OK" in exchange(server, head % b"Content-Length: 0")
    for framing in (b"Content-Length: 1000", b"Transfer-Encoding: chunked"):
        assert "401 Unauthorized" in exchange(server, head % framing)


@pytest.mark.parametrize("is_mutual", [False, True])
def test_tls_on_both_ports(stage, refused, is_mutual):
    authority = trustme.CA()
    own, clients = authority.issue_cert("127.0.0.1"), authority.issue_cert("client")
    root, key = authority.cert_pem.bytes(), own.private_key_pem.bytes()
    tls = Tls(own.cert_chain_pems[0].bytes(), key, root if is_mutual else None)
    fields = {"server_key": key, "server_cert": tls.certificate, "custom_ca": root}
    text = "".join(f"{name}: {json.dumps(pem.decode())}\n" for name, pem in fields.items())
    (stage.folder / "ssl").write_text(f"{text}client_verify: {str(is_mutual).lower()}")
    server = stage.start(
        network={"rest_tls": tls, "grpc_tls": read_ssl_config(stage.folder / "ssl")}
    )

    def over_rest(context):
        connection = http.client.HTTPSConnection(*server.address, timeout=WAIT, context=context)
        with contextlib.closing(connection), contextlib.suppress(OSError):
            connection.request("POST", "/v1/models/m:predict", '{"inputs": [1]}')
            return json.load(connection.getresponse()) == {"outputs": [2]}
        return False

    def over_grpc(*identity):
        credentials = grpc.ssl_channel_credentials(root, *identity)
        with grpc.secure_channel(server.target, credentials) as channel:
            return not HealthStub(channel).Check.future(HealthCheckRequest(), WAIT).exception()

    context = ssl.create_default_context(cadata=root.decode())
    assert over_rest(context) == over_grpc() == (not is_mutual)
    clients.configure_cert(context)
    assert over_rest(context)
    assert over_grpc(clients.private_key_pem.bytes(), clients.cert_chain_pems[0].bytes())
    assert refused(HealthStub(server.channel).Check, HealthCheckRequest())[0] == "UNAVAILABLE"
    with pytest.raises((OSError, http.client.HTTPException)):
        stage.predict()


@pytest.mark.parametrize("cors", [False, True])
def test_web_pages_are_let_in_only_on_request(stage, cors):
    with stage.start(network={"cors": cors}).connect() as connection:
        connection.request("OPTIONS", "/v1/models/m:predict")
        reply = connection.getresponse()
        wanted = (200, "*") if cors else (400, None)
        assert (reply.status, reply.getheader("Access-Control-Allow-Origin")) == wanted


def test_names_from_users_stay_text_in_logs_headers_and_labels(stage, tfs, refused, caplog):
    caplog.set_level("INFO", "outsize")
    name = 'a"} 1\r\nForged: \x1b[2J\u2028%0a%s\\'
    stage.write(1, 1, model=name)
    stage.write(2, "broken", model=name)
    (stage.folder / name / "3").mkdir()  # Its failure names its path.
    server, path = stage.start(name, f"{name}absent"), urllib.parse.quote(name)
    assert stage.predict(stage.FATAL, path)[0] == 500
    assert stage.predict(1, path) == 1

    for route in (f"{path}x", f"{path}/labels/{path}", f"m/{path}"):
        sent = f"GET /v1/models/{route} HTTP/1.1\r\nConnection: close\r\n\r\n"
        head, _, body = exchange(server, sent.encode()).partition("\r\n\r\n")
        assert "Forged" not in head
        assert "Forged" in json.loads(body)["error"]
    predict = tfs.Prediction(server.channel).Predict
    for spec in ({"name": f"{name}x"}, {"version_label": name}, {"signature_name": name}):
        _, message = refused(predict, tfs.request({"x": np.array([1])}, **spec))
        assert message.isprintable()
        assert r"\r\nForged: \x1b[2J\u2028%0a%s" in message
    families = text_string_to_metric_families(server.text(METRICS)[1] + "\n")
    labels = {sample.labels["model_name"] for family in families for sample in family.samples}
    assert labels == {"m", name, f"{name}absent", ""}

    server.close()
    for event in ("is available", "failed to load", "cannot list", "starting another", "unloaded"):
        assert any(event in line and "Forged" in line for line in caplog.messages), event
    assert all(line.isprintable() for line in caplog.messages)


def test_metrics_count_outcomes_and_clients_cannot_mint_labels(stage, tfs):
    odd = 'a"} 1\n\\'
    stage.write(1, 1, model=odd)
    server = stage.start(odd)
    for x, model in ((1, "m"), (1, "m"), (stage.REFUSED, "m"), (1, "minted"), (1, "coined")):
        stage.predict(x, model)
    tfs.Prediction(server.channel).Predict(tfs.request({"x": np.array([1])}, name=odd), WAIT)
    samples = {
        (sample.name.removeprefix(":tensorflow:serving:"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(server.text(METRICS)[1] + "\n")
        for sample in family.samples
    }
    assert {key[1:]: value for key, value in samples.items() if key[0] == "request_count"} == {
        ("m", "OK"): 2,
        ("m", "INVALID_ARGUMENT"): 1,
        ("", "NOT_FOUND"): 2,
        (odd, "OK"): 1,
    }
    assert samples["request_latency_count", "predict", "REST", "m"] == 2
    assert samples["request_latency_count", "predict", "GRPC", odd] == 1
    assert samples["runtime_latency_count", "Predict", "m", "staged"] == 2
    assert samples["batching_session:queuing_latency_count", "m"] == 2
