"""Turn the operator's files into settings. Each fault names its file, and where known its line."""

import contextlib
import functools
import importlib.util
import json
import logging
import math
import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from outsize.devices.lists import parse_gpus
from outsize.errors import ArgumentError
from outsize.serve.access import server_context
from outsize.serve.codes import Code, ServingError, invalid, one_line, quoted
from outsize.serve.formats import is_version_folder
from outsize.serve.schema import POOL, message_class
from outsize.serve.settings import (
    MAX_INSTANCES,
    NO_GPU,
    Batching,
    Channel,
    Execution,
    Location,
    ModelSettings,
    Network,
    Policy,
    RequestLog,
    Tls,
    Url,
)
from outsize.storage.paths import at_home
from outsize.suggestions import closest
from outsize.units import parse_size

# Read the operator's files, as people write and save them: plain text, and protobuf text.

_STRING_OR_COMMENT = r""" "(?:[^"\\\n]|\\.)*" | '(?:[^'\\\n]|\\.)*' | \#.* """
# Python's parser refuses a comma that ends a list, and a space pasted from a web page.
_STRAY = re.compile(rf"({_STRING_OR_COMMENT}) | ,(?=(?:\s|\#.*\n)*\]) | [^\S\n]", re.VERBOSE)
_UNKNOWN_FIELD = re.compile(r'Message type "([\w.]+)" has no field named "(.*)"')


class UnparsableError(ServingError):
    """A file is not protobuf text of the kind expected."""


def reading(path: Path, kind: str, *, skip_unknown: bool = False) -> AbstractContextManager[Any]:
    """Yields the file as a `tensorflow.serving` message. An error in the block is the file's."""
    return parsing(_read(path), path, f"tensorflow.serving.{kind}", skip_unknown=skip_unknown)


@contextlib.contextmanager
def parsing(data: bytes, path: object, kind: str, *, skip_unknown: bool = False) -> Iterator[Any]:
    message = message_class(kind)()
    text = _STRAY.sub(lambda found: found[1] or " ", _decode(data, path))
    try:
        text_format.Parse(text, message, descriptor_pool=POOL, allow_unknown_field=skip_unknown)
    except text_format.ParseError as error:
        place = f", line {error.GetLine()}" if error.GetLine() else ""
        cause = _explain(error, text, kind)
        raise UnparsableError(Code.INVALID_ARGUMENT, f"{path}{place}: {cause}") from None
    except RecursionError:
        raise invalid(f"{path} is nested too deeply.") from None
    try:
        yield message
    except ServingError as error:
        raise ServingError(error.code, f"{path}: {error}") from None


def read_text(path: Path, errors: str = "strict") -> str:
    return _decode(_read(path), path, errors)


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise invalid(f"{path} cannot be opened: {error.strerror}.") from None


def _decode(data: bytes, path: object, errors: str = "strict") -> str:
    """UTF-8, or what a byte-order mark says. Lines end in a line feed."""
    try:
        return re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data), errors))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise invalid(
            f"{path}, line {line}: this is not {error.encoding.upper()} text. Save it as UTF-8."
        ) from None


def _explain(error: text_format.ParseError, text: str, kind: str) -> str:
    # Without the line itself, which may hold a private key.
    cause = one_line(re.sub(r"^\d+:\d+ : ('.*?': )?", "", str(error), flags=re.DOTALL)[:200])
    if unknown := _UNKNOWN_FIELD.match(cause):
        fields = list(POOL.FindMessageTypeByName(unknown[1]).fields_by_name)
        if close := closest(unknown[2], fields, likeness=0.8):
            return f'there is no field "{unknown[2]}" here. Did you mean {close}?'
        return f'there is no field "{unknown[2]}" here, only {", ".join(fields)}.'
    line = text.split("\n")[(error.GetLine() or 1) - 1]
    if cause == 'Expected "{".' and kind.startswith("tensorflow"):
        wrapped = message_class("tensorflow.serving.BatchingParameters").DESCRIPTOR.fields
        for name, value in re.findall(r"(\w+) *[:=]? *(\d+|true|false)\b", line):
            if any(field.name == name and field.message_type for field in wrapped):
                return f"write {name} {{ value: {value} }}."
    if cause.startswith("Expected string"):
        return f'{cause.rstrip(".")}. Put it in straight quotes, as in "this".'
    return cause


# TensorFlow Serving's batching parameters, wherever they are written.

log = logging.getLogger(__name__)

_VERSION_FILE = "batching_params.pbtxt"


def read_batching(path: Path | None) -> Batching:
    """With no file, the defaults."""
    if path is None:
        return to_batching(message_class("tensorflow.serving.BatchingParameters")())
    with reading(path, "BatchingParameters") as parameters:
        return to_batching(parameters)


def read_version_batching(folder: Path) -> Batching | None:
    return read_batching(folder / _VERSION_FILE) if (folder / _VERSION_FILE).exists() else None


def read_platform_batching(path: Path) -> Batching | None:
    """The one part of a platform config that has a meaning here."""
    adapter = message_class("tensorflow.serving.SavedModelBundleSourceAdapterConfig")()
    with reading(path, "PlatformConfigMap", skip_unknown=True) as platforms:
        platforms.platform_configs["tensorflow"].source_adapter_config.Unpack(adapter)
        if adapter.legacy_config.HasField("batching_parameters"):
            return to_batching(adapter.legacy_config.batching_parameters)
    return None


def to_batching(parameters: Any) -> Batching:
    def number(name: str, default: int, least: int = 1) -> int:
        value: int = getattr(parameters, name).value if parameters.HasField(name) else default
        if value < least:
            raise invalid(f"{name} is {value}, but must be at least {least}.")
        return value

    for name in ("num_batch_threads", "thread_pool_name"):
        if parameters.HasField(name):
            _warn_once(f"{name} is ignored: models share no pool; `instances` runs batches at once")
    request_rows = batch_rows = number("max_batch_size", 1000)
    if parameters.enable_large_batch_splitting.value:
        batch_rows = number("max_execution_batch_size", request_rows)
    sizes = list(parameters.allowed_batch_sizes)
    is_ascending = sizes == sorted(set(sizes)) and min(sizes, default=1) > 0
    if sizes and not (is_ascending and sizes[-1] in (request_rows, batch_rows)):
        raise invalid(
            f"allowed_batch_sizes must ascend to max_batch_size, which is {request_rows}."
        )
    batch_rows = min([batch_rows, *sizes[-1:]])
    return Batching(
        batch_rows=batch_rows,
        request_rows=request_rows,
        queue_rows=batch_rows * number("max_enqueued_batches", 10),
        wait_seconds=number("batch_timeout_micros", 0, least=0) / 1e6,
        allowed_sizes=tuple(sizes),
        pad=parameters.pad_variable_length_inputs,
    )


@functools.cache
def _warn_once(warning: str) -> None:
    log.warning("%s", warning)


# The list of models, from a config file or a reload call.

_URL = re.compile(
    r"""(?P<root>
        s3://(?:(?:https?://)?[\w.-]+:\d+/)?[\w.-]+  # Triton puts an endpoint before the bucket.
        | (?:gs|az)://[\w.-]+
        | as://\w+/[\w-]+
        | abfss?://[\w-]+@[\w.-]+
    )(?:/(?P<key>.+))?""",
    re.VERBOSE | re.ASCII,
)


def read_models(path: Path) -> tuple[ModelSettings, ...]:
    with reading(path, "ModelServerConfig") as config:
        return to_models(config, path.absolute().parent)


def to_models(config: Any, start: Path | None) -> tuple[ModelSettings, ...]:
    """Relative paths begin at `start`. With None they are refused."""
    # An empty file is more likely half-written than meant to unload everything.
    if not config.HasField("model_config_list"):
        raise invalid("there is no model_config_list.")
    models: dict[str, ModelSettings] = {}
    for entry in config.model_config_list.config:
        if not entry.name:
            raise invalid(f"model {len(models) + 1} in the list has no name.")
        if entry.name in models:
            raise invalid(f"model {quoted(entry.name)} is listed twice.")
        try:
            models[entry.name] = ModelSettings(
                entry.name,
                to_base_path(entry.base_path, start),
                to_policy(entry.model_version_policy),
                dict(entry.version_labels),
                _to_execution(entry),
                _to_request_log(entry.logging_config, start),
            )
        except ServingError as error:
            raise invalid(f"model {quoted(entry.name)}: {error}") from None
    return tuple(models.values())


def to_base_path(text: str, start: Path | None) -> Location:
    path = to_location(text, start)
    # A client's is not looked at: it is not to learn what is outside the roots.
    if start and isinstance(path, Path):
        with contextlib.suppress(OSError):  # It may become readable. Until then, polling complains.
            if path.is_file() or is_version_folder(path):
                raise invalid(f"a base path holds the numbered versions, but {_misplaced(path)}.")
    return path


def to_location(text: str, start: Path | None) -> Location:
    if not (text := text.removeprefix("file://")):
        raise invalid("the base path is missing.")
    return _to_url(text) if "://" in text else _to_path(text, start)


def _to_path(text: str, start: Path | None) -> Path:
    if "\0" in text:
        raise invalid(f"{quoted(text, 500)} is not a path.")
    try:
        os.fsencode(text)
    except UnicodeEncodeError:
        raise invalid(f"the locale cannot spell {quoted(text, 500)}. Set LC_ALL=C.UTF-8.") from None
    if start is None and not Path(text).is_absolute():
        raise invalid(f"{quoted(text, 500)} is not an absolute path.")
    return start / at_home(text) if start else Path(text)


def _to_url(text: str) -> Url:
    if "?" in text or re.search(r"://[^/]*:[^/]*@", text):  # It is not echoed.
        raise invalid(
            "a URL cannot hold a query or a password. Put credentials in the environment."
        )
    if not (found := _URL.fullmatch(text.rstrip("/"))):
        raise invalid(
            f"{quoted(text, 500)} is not a local folder, s3://BUCKET/PATH, gs://BUCKET/PATH or "
            "az://CONTAINER/PATH. Copy or mount it first."
        )
    if (key := found["key"]) and ({"", ".", ".."} & set(key.split("/")) or not key.isprintable()):
        raise invalid(f'{quoted(text, 500)} has a part that is empty, ".", ".." or unprintable.')
    if importlib.util.find_spec("obstore") is None:
        raise invalid(f'{quoted(text, 500)} needs obstore. Install Outsize with its "cloud" extra.')
    return Url(found["root"], key or "")


def to_gpus(text: str) -> str:
    """Spelled in one way, so that only a change of GPUs loads a model again."""
    if text.strip().lower() == NO_GPU:
        return NO_GPU
    try:
        numbers = parse_gpus(text)
    except ArgumentError as error:
        raise invalid(f'{one_line(str(error))} "{NO_GPU}" is the CPU.') from None
    return ",".join(map(str, sorted(numbers))) if numbers else "all"


def _misplaced(path: Path) -> str:
    what, version = ("a file", path.parent) if path.is_file() else ("one version", path)
    if version.name.isdigit():
        return f"{path} is {what}. Give {version.parent}"
    if path.is_file():
        return f"{path} is a file. Put it in a folder such as NAME/1, and give NAME"
    return f"{path} is one version. Move its files into {path / '1'}"


def to_policy(policy: Any) -> Policy:
    match policy.WhichOneof("choice"):
        case "all":
            return Policy(None, is_given=True)
        case "specific" if not policy.specific.versions:
            raise invalid("the policy `specific` names no versions.")
        case "specific":
            return Policy(None, frozenset(policy.specific.versions), is_given=True)
    return Policy(policy.latest.num_versions or 1, is_given=policy.HasField("latest"))


def _to_execution(entry: Any) -> Execution:
    if max(entry.instances, entry.threads) > MAX_INSTANCES:
        raise invalid(f"instances and threads can each be at most {MAX_INSTANCES}.")
    is_batched = entry.HasField("batching_parameters")
    batching = to_batching(entry.batching_parameters) if is_batched else None
    gpus = entry.gpu and to_gpus(entry.gpu)
    try:
        budget = parse_size(entry.volume_memory, "volume_memory") if entry.volume_memory else 0
    except ArgumentError as error:
        raise invalid(one_line(str(error))) from None
    return Execution(batching, entry.instances, entry.threads, gpus, budget)


def _to_request_log(config: Any, start: Path | None) -> RequestLog | None:
    rate, prefix = config.sampling_config.sampling_rate, config.log_collector_config.filename_prefix
    if not 0 <= rate <= 1:
        raise invalid(f"sampling_rate is {rate}, but must be from 0 to 1.")
    if config.sampling_config.per_task_sampling_configs:
        _warn_once("per_task_sampling_configs is ignored: every server uses sampling_rate")
    if not rate:
        return None
    if not prefix or "://" in prefix.removeprefix("file://"):
        _warn_once("logging_config is ignored: it needs a filename_prefix on this machine")
        return None
    path = _to_path(prefix.removeprefix("file://"), start)
    return RequestLog(path / "requests" if prefix.endswith("/") else path, rate)


# The files and flags that say how the ports behave: TLS, the token, metrics, gRPC's options.

_LARGEST = 2**31 - 1
_CHANNEL_ARGUMENTS = {
    "grpc.max_concurrent_streams": "streams",
    "grpc.max_receive_message_length": "receive_bytes",
    "grpc.max_send_message_length": "send_bytes",
    "grpc.max_connection_idle_ms": "idle_seconds",
    "grpc.max_connection_age_ms": "age_seconds",
    "grpc.max_connection_age_grace_ms": "grace_seconds",
    "grpc.keepalive_time_ms": "ping_seconds",
    "grpc.keepalive_timeout_ms": "ping_timeout_seconds",
}


def read_tls(certificate: Path | None, key: Path | None, authority: Path | None) -> Tls | None:
    if not (certificate or key or authority):
        return None
    if not (certificate and key):
        raise invalid("TLS needs both --tls_cert_file and --tls_key_file.")
    trusted = _read_pem(authority) if authority else None
    return _checked(Tls(_read_pem(certificate), _read_pem(key), trusted))


def read_ssl_config(path: Path) -> Tls:
    with reading(path, "SSLConfig") as config:
        if config.client_verify and not config.custom_ca:
            raise invalid("client_verify needs a custom_ca to verify against.")
        authority = config.custom_ca.encode() if config.client_verify else None
        return _checked(Tls(config.server_cert.encode(), config.server_key.encode(), authority))


def read_token(path: Path) -> bytes:
    token = read_text(path).strip().encode()
    if not re.fullmatch(rb"[!-~]+", token):
        raise invalid(f"{path} must hold one token, in ASCII and without spaces.")
    return token


def read_metrics_path(path: Path) -> str | None:
    with reading(path, "MonitoringConfig") as config:
        route = config.prometheus_config.path or Network.metrics_path
        return f"/{route}".replace("//", "/", 1) if config.prometheus_config.enable else None


def to_channel(text: str) -> Channel:
    """From gRPC's channel arguments."""
    fields: dict[str, Any] = {}
    for pair in filter(None, map(str.strip, text.split(","))):
        key, equals, value = map(str.strip, pair.partition("="))
        if not (key and equals):
            raise invalid(f"--grpc_channel_arguments takes key=value pairs, not {quoted(pair)}.")
        if (name := _CHANNEL_ARGUMENTS.get(key)) is None:
            log.warning("%s is ignored: the server's HTTP/2 has no such setting", quoted(key))
        elif value == "-1" and name.endswith("_bytes"):
            fields[name] = _LARGEST
        elif not (re.fullmatch("[0-9]{1,19}", value) and (int(value) or name == "grace_seconds")):
            raise invalid(f"{key} must be a positive whole number, not {quoted(value)}.")
        elif name.endswith("_seconds"):  # To gRPC, the largest means never.
            fields[name] = int(value) / 1000 if int(value) < _LARGEST else math.inf
        else:
            fields[name] = min(int(value), _LARGEST)
    return Channel(**fields)


def _read_pem(path: Path) -> bytes:
    """Python refuses accents, which can only be in the comments between its blocks."""
    return read_text(path, "ignore").encode("ascii", "ignore")


def _checked(tls: Tls) -> Tls:
    """So that a fault is told with the name of its file."""
    server_context(tls)
    return tls
