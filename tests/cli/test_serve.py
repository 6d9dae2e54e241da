import contextlib
import http.client
import json
import os
import queue
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import onnx
import onnx.parser
import pytest
import torch
import trustme
from torch.testing import assert_close
from typer.testing import CliRunner

from outsize import OutsizeError, bundles
from outsize.cli.main import build_app
from outsize.serve.settings import (
    Batching,
    Channel,
    Control,
    Downloads,
    Limits,
    Loading,
    ModelSettings,
    Network,
    Repositories,
    Settings,
    Url,
)

WAIT = 120
SERVE = [sys.executable, "-m", "outsize", "serve"]


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture
def grpc_port(port):
    with socket.create_server(("127.0.0.1", port)), socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def running(*flags):
    """Yields the process, and a function that returns its log up to a given text."""
    lines = queue.Queue()

    def log_until(text):
        log = ""
        while text not in log:
            line = lines.get(timeout=WAIT)
            assert line is not None, f"the server ended: {log}"
            log += line
        return log

    def forward():
        for line in process.stderr:
            lines.put(line)
        lines.put(None)

    with subprocess.Popen([*SERVE, *flags], stderr=subprocess.PIPE, text=True) as process:
        reader = threading.Thread(target=forward)
        reader.start()
        try:
            yield process, log_until
        finally:
            process.kill()
            reader.join(WAIT)


def predict(port, x):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=WAIT)) as client:
        client.request("POST", "/v1/models/ratings:predict", json.dumps({"instances": x.tolist()}))
        return torch.tensor(json.load(client.getresponse())["predictions"])


def test_it_serves_follows_new_versions_and_ends_on_sigterm(tmp_path, port, grpc_port):
    old, new, x = torch.nn.Linear(2, 1), torch.nn.Linear(2, 1), torch.rand(3, 2)
    bundles.save(old, (x,), tmp_path)
    with running(
        "--model_name=ratings",
        f"--model_base_path={tmp_path}",
        f"--port={grpc_port}",
        "--rest_api_num_threads=16",
        f"--rest_api_port={port}",
        "--file_system_poll_wait_seconds=0.05",
    ) as (process, log_until):
        log = log_until(f"gRPC is at 127.0.0.1:{grpc_port}, for this machine only")
        assert f"http://127.0.0.1:{port}, for this machine only" in log
        assert log.count("WARNING") == log.count("--rest_api_num_threads is ignored") == 1
        assert_close(predict(port, x), old(x))
        bundles.save(new, (x,), tmp_path)
        log_until("version 2 is available")
        assert_close(predict(port, x), new(x))
        log_until("version 1 is unloaded")
        family = descendants(process.pid)
        assert "torch" not in Path(f"/proc/{process.pid}/maps").read_text()
        for pid in (*family, process.pid):  # As a service manager does.
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)
        assert process.wait(WAIT) == 0
        assert not any(map(is_running, family))


def descendants(pid):
    lists = []
    for path in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            lists.append(path.read_text().split())
    children = [int(child) for found in lists for child in found]
    return children + [found for child in children for found in descendants(child)]


def is_running(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def test_no_child_outlives_a_killed_server_even_if_it_is_frozen(tmp_path, port):
    graph = '<ir_version: 9, opset_import: ["" : 20]> m (float[N] x) => (float[N] y) {y = Neg(x)}'
    (tmp_path / "1").mkdir()
    onnx.save(onnx.parser.parse_model(graph), tmp_path / "1/model.onnx")
    flags = f"--model_base_path={tmp_path}", f"--rest_api_port={port}", "--port=0"
    with running(*flags, "--model_instances=2") as (process, log_until):
        log_until("REST is at")
        family = descendants(process.pid)
        assert len(family) == 3
        for pid in family:
            os.kill(pid, signal.SIGSTOP)
        process.kill()
        deadline = time.monotonic() + WAIT
        while any(map(is_running, family)):
            assert time.monotonic() < deadline
            time.sleep(0.01)


def test_it_starts_before_the_model_exists_and_ends_on_ctrl_c(tmp_path, port):
    flags = f"--model_base_path={tmp_path / 'later'}", f"--rest_api_port={port}", "--port=0"
    with running(*flags) as (process, log_until):
        assert 'later": No such file or directory' in log_until("REST is at")
        process.send_signal(signal.SIGINT)
        assert process.wait(WAIT) == 0


def refusal(*flags):
    ended = subprocess.run([*SERVE, *flags], capture_output=True, text=True, timeout=WAIT)
    assert ended.returncode == 1
    (line,) = ended.stderr.splitlines()
    return line


@pytest.mark.parametrize(
    ("flag", "other"), [("--rest_api_port", "--port"), ("--port", "--rest_api_port")]
)
def test_a_port_in_use_is_named(tmp_path, flag, other):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert refusal(f"--model_base_path={tmp_path}", f"{flag}={port}", f"{other}=0") == (
            f"error: cannot listen on 127.0.0.1, port {port}: Address already in use. "
            f"Choose another {flag}."
        )


@pytest.fixture
def parse(monkeypatch, tmp_path):
    """Returns the settings that the server would be started with."""

    def invoke(*flags):
        started = []
        monkeypatch.setattr("outsize.serve.server.run", started.append)
        monkeypatch.setattr("outsize.cli.commands.serve._start_logging", lambda _: None)
        result = CliRunner().invoke(build_app(), ["serve", *flags], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return started[0]

    monkeypatch.chdir(tmp_path)
    return invoke


def test_the_defaults_are_the_settings_own(parse, tmp_path):
    assert parse("--model_base_path=m") == Settings((ModelSettings("default", tmp_path / "m"),))


def test_tensorflow_servings_flags_arrive(parse, tmp_path, caplog):
    Path("models").write_text('model_config_list { config { name: "a" base_path: "a" } }')
    Path("batching").write_text("max_batch_size { value: 4 }")
    Path("monitoring").write_text('prometheus_config { enable: true path: "/metrics" }')
    Path("token").write_text("s3cret\r\n")
    flags = """--model_base_path=overridden --model_config_file=models --port=9000
        --rest_api_port=0 --grpc_socket_path=socket
        --grpc_channel_arguments=grpc.max_concurrent_streams=7
        --grpc_max_threads=4 --rest_api_timeout_in_ms=1500 --rest_api_enable_cors_support=TRUE
        --enable_grpc_healthcheck_service --model_config_file_poll_wait_seconds=60
        --file_system_poll_wait_seconds=0 --allow_version_labels_for_unavailable_models
        --saved_model_tags=serve,gpu --max_num_load_retries=0 --load_retry_interval_micros=500000
        --num_load_threads=2 --num_load_threads=3 --enable_model_warmup=false
        --flush_filesystem_caches=false --enable_batching=true --batching_parameters_file=batching
        --enable_per_model_batching_parameters=false --tensorflow_session_parallelism=3
        --tensorflow_inter_op_parallelism=2 --per_process_gpu_memory_fraction=0.5
        --enable_signature_method_name_check=1 --enable_serialization_as_tensor_content=true
        --monitoring_config_file=monitoring --ssl_config_file= --use_alts_credentials=false
        --auth_token_file=token --model_roots=/a,b --max_request_bytes=10
        --gpu 1,0 --max_queued_bytes=2GiB"""
    assert parse(*flags.split()) == Settings(
        (ModelSettings("a", tmp_path / "a"),),
        config_file=Path("models"),
        config_poll_seconds=60,
        poll_seconds=0,
        roots=(Path("/a"), tmp_path / "b"),
        downloads=Downloads(poll_seconds=0),
        allow_early_labels=True,
        check_methods=True,
        load_retries=0,
        retry_seconds=0.5,
        batching=Batching(4, 4, 40),
        gpus="0,1",
        loading=Loading(3, 2, ("serve", "gpu"), 0, gpu_fraction=0.5),
        limits=Limits(body_bytes=10, queued_bytes=2 << 30),
        network=Network(
            rest_port=None,
            grpc_port=9000,
            grpc_socket=Path("socket"),
            channel=Channel(streams=7),
            token=b"s3cret",
            cors=True,
            rest_seconds=1.5,
            metrics_path="/metrics",
            tensor_content=True,
        ),
    )
    assert caplog.text.count("is ignored") == len(caplog.records) == 4


@pytest.mark.parametrize(
    ("environment", "flags", "name", "path"),
    [
        ({"MODEL_NAME": "a"}, "", "a", "/models/a"),
        ({"MODEL_BASE_PATH": "/srv/"}, "", "model", "/srv/model"),
        ({"MODEL_NAME": "a", "MODEL_BASE_PATH": "/srv"}, "--model_name=b", "b", "/srv/a"),
        ({"MODEL_NAME": "a", "MODEL_BASE_PATH": "/srv"}, "--model_base_path=/m", "a", "/m"),
        ({"MODEL_NAME": "a", "MODEL_BASE_PATH": "s3://b"}, "", "a", "s3://b/a"),
        ({"MODEL_NAME": "a"}, "--model_base_path=/m", "default", "/m"),
    ],
)
def test_the_containers_environment(parse, monkeypatch, environment, flags, name, path):
    for key, value in environment.items():
        monkeypatch.setenv(key, value)
    (model,) = parse(*flags.split()).models
    assert (model.name, str(model.base_path)) == (name, path)
    assert parse("--model_repository=r").models == ()


def test_what_tensorflow_serving_starts_with_starts_us(parse):
    flags = """--model_base_path=m --port=8501 --rest_api_timeout_in_ms=0 --prefer_tflite_model=true
        --file_system_poll_wait_seconds=-1 --max_num_load_retries=-1 --load_retry_interval_micros=-1
        --tensorflow_inter_op_parallelism=-1 --enable_per_model_batching_parameters"""
    found = parse(*flags.split())
    assert (found.network.rest_port, found.network.rest_seconds) == (None, float("inf"))
    assert (found.poll_seconds, found.load_retries, found.retry_seconds) == (0, 2**32 - 1, 0)
    assert (found.prefer_tflite, found.batching_by_version, found.drain_seconds) == (1, 0, 180)


def test_the_flags_of_repositories_and_logs_arrive(parse, tmp_path):
    flags = """--model_repository=a --model_repository gs://b/c/ --model_control_mode=explicit
        --load_model=x --max_model_memory=1GiB --access_log=- --enable_tracing
        --model_cache_dir=cache --max_model_cache_bytes=1KiB"""
    folders = tmp_path / "a", Url("gs://b", "c")
    assert parse(*flags.split()) == Settings(
        (),
        repositories=Repositories(folders, Control.EXPLICIT, ("x",)),
        downloads=Downloads(Path("cache"), 1024),
        on_demand=True,
        memory_bytes=1 << 30,
        access_log=Path("-"),
        tracing=True,
    )


def test_a_value_may_follow_any_flag_after_a_space(parse):
    flags = "--enable_batching true --num_load_threads 2 --enable_model_warmup 0 --port 9"
    assert parse("--model_base_path", "m", *flags.split()) == parse(
        "--model_base_path=m", "--enable_batching", "--noenable_model_warmup", "--port=9"
    )


def test_a_memory_fraction_without_a_gpu_gets_a_warning(parse, caplog):
    Path("models").write_text('model_config_list { config { name: "a" base_path: "a" gpu: "0" } }')
    parse("--model_config_file=models", "--per_process_gpu_memory_fraction=0.5")
    assert not caplog.records
    parse("--model_base_path=m", "--per_process_gpu_memory_fraction=0.5")
    assert "is ignored until --gpu" in caplog.text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model_base_path=", "name a model"),
        ("--port=0 --rest_api_port=0", "nothing to serve"),
        ("--load_model=m", "needs --model_repository"),
        ("--access_log=absent/log", "a folder that exists"),
        ("--gpu=0;1", "GPUs are given by number"),
        ("--max_request_bytes=0", "--max_request_bytes must be a size"),
        ("--model_base_path=.", "holds the numbered versions"),
        ("--model_config_file=absent", "absent cannot be opened: No such file"),
        ("--batching_parameters_file=model.onnx", "without --enable_batching"),
        ("--enable_batching=perhaps", "true or false"),
        ("--use_alts_credentials", "not supported"),
        ("--tls_key_file=model.onnx", "needs both"),
        ("--tls_key_file=model.onnx --tls_cert_file=model.onnx", "needs PEM certificates"),
        ("--ssl_config_file=model.onnx", "needs PEM certificates"),
        ("--auth_token_file=model.onnx", "must hold one token"),
    ],
)
def test_flags_that_could_not_serve_as_meant_are_refused(parse, flags, message):
    Path("model.onnx").touch()
    with pytest.raises(OutsizeError, match=message):
        parse("--model_base_path=m", *flags.split())


@pytest.mark.parametrize("first", ["", "=true", "=false"])
@pytest.mark.parametrize("last", [True, False])
def test_a_switch_that_is_given_twice_takes_its_last_value(parse, first, last):
    flag = "--rest_api_enable_cors_support"
    assert parse("--model_base_path=m", flag + first, f"{flag}={last}").network.cors is last


def test_an_ssl_config_cannot_waive_client_certificates(parse, tmp_path):
    authority = trustme.CA()
    own = authority.issue_cert("127.0.0.1")
    pems = {
        "server_key": own.private_key_pem,
        "server_cert": own.cert_chain_pems[0],
        "custom_ca": authority.cert_pem,
    }
    for name, pem in pems.items():
        pem.write_to_path(tmp_path / name)
    text = "".join(f"{name}: {json.dumps(pem.bytes().decode())}\n" for name, pem in pems.items())
    flags = """--model_base_path=m --ssl_config_file=ssl --tls_key_file=server_key
        --tls_cert_file=server_cert --tls_client_ca_file=custom_ca"""
    (tmp_path / "ssl").write_text(text)
    with pytest.raises(OutsizeError, match="would let any gRPC client in"):
        parse(*flags.split())
    (tmp_path / "ssl").write_text(f"{text}client_verify: true")
    assert parse(*flags.split()).network.grpc_tls.client_authority
    alone = ["--model_base_path=m", "--ssl_config_file=ssl"]
    assert parse(*alone).network.rest_tls.client_authority, "a port that nobody asked for"
    assert parse(*alone, "--rest_api_port=8501").network.rest_tls is None


def test_the_manual_has_every_flag():
    manual = (Path(__file__).parents[2] / "docs/serving-settings.md").read_text()
    for flag in re.findall(
        r"^  (--\w+)", CliRunner().invoke(build_app(), ["serve", "--help"]).output, re.M
    ):
        assert f"`{flag}`" in manual or flag == "--help"
