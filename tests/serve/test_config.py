import os
import subprocess
import sys
from pathlib import Path

import pytest
import trustme

from outsize.serve import config, schema
from outsize.serve.access import server_context
from outsize.serve.codes import ServingError
from outsize.serve.config import (
    read_batching,
    read_metrics_path,
    read_models,
    read_platform_batching,
    read_ssl_config,
    read_tls,
    read_token,
    to_base_path,
    to_channel,
)
from outsize.serve.settings import Batching, Channel, Execution, ModelSettings, Policy

AS_PEOPLE_WRITE = """
# Two models, [one,] of them ours.
model_config_list: {
  config: {
    name: "café, ]",
    base_path: "my models/é",
    model_platform: "tensorflow",
    model_version_policy: { specific: { versions: [1, 2, ], versions: 5 } },
    version_labels { key: 'stable' value: 1 },
  },
  config {
    name: 'b'; base_path: '~/b'; model_type: TENSORFLOW
    model_version_policy { latest { num_versions: 3 } }
    gpu: "3, 1"
    instances: 2 batching_parameters { max_batch_size { value: 8 } }
  },
}
"""


@pytest.fixture
def file(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "config").write_bytes(text.encode(encoding))
        return tmp_path / "config"

    return write


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_model_list_as_people_write_and_save_it(file, tmp_path, encoding, newline):
    text = AS_PEOPLE_WRITE.replace("\n", newline).replace("    ", "\N{NO-BREAK SPACE}\t")
    policy, execution = (
        Policy(None, frozenset({1, 2, 5})),
        Execution(Batching(8, 8, 80), 2, 0, "1,3"),
    )
    assert read_models(file(text, encoding)) == (
        ModelSettings("café, ]", tmp_path / "my models/é", policy, {"stable": 1}),
        ModelSettings("b", Path.home() / "b", Policy(3), {}, execution),
    )


@pytest.mark.parametrize("encoding", ["cp1251", "cp1252"])
def test_a_file_in_a_code_page_is_refused_and_never_misread(file, tmp_path, encoding):
    name = b"\xe9\xf0".decode(encoding)
    text = f'model_config_list {{\nconfig {{ name: "{name}" base_path: "a" }} }}'
    with pytest.raises(ServingError, match="config, line 2: this is not UTF-8 text"):
        read_models(file(text, encoding))
    with pytest.raises(ServingError, match="cannot be opened: Is a directory"):
        read_token(tmp_path)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (
            'name: "a"\nbase_pth: "a"',
            'line 2: there is no field "base_pth" here. Did you mean base_path?',
        ),
        ("colour: 1", 'no field "colour" here, only name, base_path, '),
        ("name: a", "line 1: Expected string"),
        ("gpu: 0", "straight quotes"),
        ("name: \N{LEFT DOUBLE QUOTATION MARK}a", "straight quotes"),
        ('name: "a" base_path: "a" gpu: "first"', 'model "a": GPUs are given by number'),
        ('name: "a"', 'model "a": the base path is missing'),
        ('base_path: "a"', "model 1 in the list has no name"),
        ('name: "a" base_path: "a" } config { name: "a"', "listed twice"),
        ('name: "a" base_path: "hdfs://cluster/a"', "not a local folder"),
        ('name: "a" base_path: "s3://bucket/a/../b"', 'a part that is empty, "."'),
        ('name: "a" base_path: "az://c/a?sig=x"', 'model "a": a URL cannot hold a query'),
        (
            'name: "a" base_path: "a" logging_config { sampling_config { sampling_rate: 10 } }',
            "must be from 0 to 1",
        ),
        ('name: "a" base_path: "config"', "holds the numbered versions"),
        ('name: "a" base_path: "a" model_version_policy { specific {} }', "names no versions"),
        ('name: "a" base_path: "a" instances: 1000', "at most 256"),
        ('name: "a" base_path: "a" volume_memory: "much"', "volume_memory"),
        ('name: "a" base_path: "a" {', "line 1"),
    ],
)
def test_a_mistake_names_its_file_and_cause(file, config, message):
    path = file(f"model_config_list {{ config {{ {config} }} }}")
    with pytest.raises(ServingError) as raised:
        read_models(path)
    assert str(raised.value).startswith(str(path))
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("model", "given", "remedy"),
    [
        ("m/7/model.onnx", "m/7", "is one version. Give {}/m."),
        ("m/7/model.onnx", "m/7/model.onnx", "is a file. Give {}/m."),
        ("m/model.onnx", "m", "Move its files into {}/m/1."),
        ("model.onnx", "model.onnx", "such as NAME/1, and give NAME."),
    ],
)
def test_a_base_path_that_is_a_model_itself_is_told_the_remedy(tmp_path, model, given, remedy):
    (tmp_path / model).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / model).touch()
    with pytest.raises(ServingError) as raised:
        to_base_path(given, tmp_path)
    assert str(raised.value).endswith(remedy.format(tmp_path))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_tokens_and_certificates_as_windows_saves_them(tmp_path, encoding):
    def save(name, text):
        (tmp_path / name).write_text(text, encoding, newline="\r\n")
        return tmp_path / name

    authority = trustme.CA()
    own = authority.issue_cert("127.0.0.1")
    tls = read_tls(
        save("my cért.pem", own.cert_chain_pems[0].bytes().decode()),
        save("key.pem", own.private_key_pem.bytes().decode()),
        save("ca.pem", f"# Autorité\n{authority.cert_pem.bytes().decode()}"),
    )
    assert server_context(tls).cert_store_stats()["x509_ca"] == 1
    assert tls.certificate == own.cert_chain_pems[0].bytes()
    assert read_token(save("token", "s3cret\n")) == b"s3cret"


def test_a_path_that_the_locale_cannot_spell_is_explained(file):
    command = [
        sys.executable,
        "-m",
        "outsize",
        "serve",
        f"--model_config_file={file(AS_PEOPLE_WRITE)}",
    ]
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    ended = subprocess.run(command, env=ascii_only, capture_output=True, text=True, timeout=60)
    assert ended.stderr.endswith("Set LC_ALL=C.UTF-8.\n")


def test_batching_parameters(file):
    assert read_batching(None) == read_batching(file("")) == Batching(1000, 1000, 10_000)
    text = """max_batch_size { value: 64 } batch_timeout_micros { value: 2000 }
        max_enqueued_batches { value: 3 } num_batch_threads { value: 8 }
        enable_large_batch_splitting { value: true } max_execution_batch_size { value: 16 }
        allowed_batch_sizes: 4 allowed_batch_sizes: 16 pad_variable_length_inputs: true"""
    assert read_batching(file(text)) == Batching(16, 64, 48, 0.002, (4, 16), pad=True)
    split = "max_batch_size { value: 4096 } enable_large_batch_splitting { value: true }"
    assert read_batching(file(f"{split} allowed_batch_sizes: [8, 4096]")).batch_rows == 4096
    split += " max_execution_batch_size { value: 8 } allowed_batch_sizes: [8, 4096]"
    assert read_batching(file(split)) == Batching(8, 4096, 80, 0, (8, 4096))
    for text, message in [
        ("max_batch_size { value: 0 }", "at least 1"),
        ("allowed_batch_sizes: 8 max_batch_size: 8", "line 1: write max_batch_size { value: 8 }"),
        ("allowed_batch_sizes: [2, 4]", "must ascend to max_batch_size, which is 1000"),
    ]:
        with pytest.raises(ServingError, match=message):
            read_batching(file(text))


def test_a_batching_parameter_with_no_meaning_here_gets_one_warning(file, caplog):
    config._warn_once.cache_clear()
    for _ in range(2):
        read_batching(file('num_batch_threads { value: 8 } thread_pool_name { value: "a" }'))
    ignored = [message.partition(" is ignored: ")[0] for message in caplog.messages]
    assert ignored == ["num_batch_threads", "thread_pool_name"]


def test_a_platform_config_gives_its_batching(file):
    text = """platform_configs { key: "tensorflow" value { source_adapter_config {
        [type.googleapis.com/tensorflow.serving.SavedModelBundleSourceAdapterConfig] {
          legacy_config {
            session_config { gpu_options { allow_growth: true } }
            batching_parameters { max_batch_size { value: 4 } }
        } } } } }"""
    assert read_platform_batching(file(text)) == Batching(4, 4, 40)
    assert read_platform_batching(file("")) is None


def test_the_smaller_files_and_flags(file):
    assert read_metrics_path(file('prometheus_config { enable: true, path: "/m" }')) == "/m"
    assert read_metrics_path(file("prometheus_config { enable: false }")) is None
    unreachable = f'model_config_list {{ config {{ name: "a" base_path: "{"a" * 300}" }} }}'
    assert read_models(file(unreachable))[0].name == "a"
    with pytest.raises(ServingError, match="line 1") as raised:
        read_ssl_config(file('server_key: "SECRET" server_cert "'))
    assert "SECRET" not in str(raised.value)


def test_channel_arguments_are_honoured_ignored_or_refused(caplog):
    text = """grpc.max_connection_age_ms=1500, grpc.max_receive_message_length=-1, grpc.b=x,
        grpc.max_connection_idle_ms=2147483647"""
    assert to_channel(text) == Channel(age_seconds=1.5, idle_seconds=float("inf"))
    assert caplog.messages == ['"grpc.b" is ignored: the server\'s HTTP/2 has no such setting']
    for bad in ("grpc.b", "grpc.max_concurrent_streams=0", "grpc.keepalive_time_ms=1s"):
        with pytest.raises(ServingError, match=bad.partition("=")[0]):
            to_channel(bad)


def test_a_polled_file_is_followed_and_a_bad_one_changes_nothing(stage, caplog):
    def write(text):
        (stage.folder / "draft").write_text(text)
        (stage.folder / "draft").rename(config)

    stage.write(1, 1)
    stage.write(1, 5, model="other")
    config = stage.folder / "models.config"
    write("")
    stage.start(config_file=config, config_poll_seconds=0.01)
    stage.until(lambda: "there is no model_config_list" in caplog.text)
    assert stage.predict() == 1
    write('model_config_list { config { name: "other" base_path: "other" } }')
    stage.until(lambda: stage.predict(model="other") == 5)
    assert stage.predict()[0] == 404
    assert caplog.text.count("the config file is ignored") == 1


def test_a_base_path_that_links_to_itself_holds_up_nothing(stage):
    stage.write(1, 3)
    (loop := stage.folder / "loop").symlink_to("loop")
    stage.start("loop", roots=(loop,))
    assert (stage.predict(), stage.predict(model="loop")[0]) == (3, 404)


def test_the_compiled_schema_matches_its_sources(tmp_path):
    folder, compiled = Path(schema.__file__).parent, tmp_path / "schema.binpb"
    command = [sys.executable, "-m", "grpc_tools.protoc", "-I.", f"--descriptor_set_out={compiled}"]
    subprocess.run(
        [*command, *sorted(p.name for p in folder.glob("*.proto"))], cwd=folder, check=True
    )
    assert compiled.read_bytes() == (folder / compiled.name).read_bytes(), "run `make schema`"
