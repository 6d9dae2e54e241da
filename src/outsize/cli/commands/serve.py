"""`outsize serve`, which also reads a command line that was written for TensorFlow Serving."""

import logging
import math
import os
from collections.abc import Container
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from outsize import __version__
from outsize.errors import ArgumentError
from outsize.serve.settings import (
    MAX_INSTANCES,
    NO_GPU,
    Control,
    Downloads,
    Limits,
    Loading,
    ModelSettings,
    Network,
    Repositories,
    Settings,
)
from outsize.storage.paths import at_home
from outsize.units import format_size, parse_size

log = logging.getLogger("outsize")

_THREADS = "requests are handled on an event loop"
_LOADS = "each model loads and unloads by itself"
_TENSORFLOW = "SavedModels run in a plain TensorFlow session"
# With the reason. Neglecting these can cost speed, but neither safety nor a right answer.
_IGNORED = {
    **dict.fromkeys(("grpc_max_threads", "rest_api_num_threads"), _THREADS),
    **dict.fromkeys(("num_load_threads", "num_unload_threads"), _LOADS),
    **dict.fromkeys(
        (
            *("enable_profiler", "mixed_precision", "num_tflite_interpreters_per_pool"),
            *("num_tflite_pools", "tensorflow_session_config_file"),
            *("remove_unused_fields_from_bundle_metagraph", "thread_pool_factory_config_file"),
            *("xla_cpu_compilation_enabled", "xla_gpu_compilation_enabled"),
        ),
        _TENSORFLOW,
    ),
    "enable_grpc_healthcheck_service": "the health service is always on",
    "flush_filesystem_caches": "the server keeps no file cache",
    "skip_initialize_tpu": "TPUs are not used",
}
_TRUTH = {"true": True, "1": True, "false": False, "0": False}


class Command(TyperCommand):
    """Takes `--switch=true`, and leaves in `context.meta["ignored"]` the flags it has dropped."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        switches = {p.opts[0]: p for p in self.params if getattr(p, "is_flag", False)}
        ignored: dict[str, str] = ctx.meta.setdefault("ignored", {})
        kept: list[str] = []
        for arg in _with_values(args, switches):
            flag, equals, value = arg.partition("=")
            name = flag.removeprefix("--") if flag.startswith("--") else ""
            if name in _IGNORED:
                ignored[flag] = _IGNORED[name]
            elif name == "use_alts_credentials":
                if not equals or _truth(flag, value):
                    raise ArgumentError(f"{flag} is not supported. Use --tls_cert_file instead.")
            elif flag in switches and equals:
                kept = [earlier for earlier in kept if earlier != flag]  # The last one wins.
                kept += [flag] if _truth(flag, value) else switches[flag].secondary_opts
            else:
                kept.append(arg)
        return super().parse_args(ctx, kept)


def _with_values(args: list[str], switches: Container[str]) -> list[str]:
    """Typer takes `--flag value` for the other flags, so people write it for these too."""
    joined: list[str] = []
    for arg in args:
        flag = joined[-1] if joined else ""
        if not arg.startswith("-") and (flag in switches or flag.removeprefix("--") in _IGNORED):
            joined[-1] += f"={arg}"
        else:
            joined.append(arg)
    return joined


def _truth(flag: str, value: str) -> bool:
    if value.lower() not in _TRUTH:
        raise ArgumentError(f'{flag} is true or false, not "{value}".')
    return _TRUTH[value.lower()]


def _flag(name: str, meaning: str, **more: Any) -> Any:
    """Spelled with underscores, as TensorFlow Serving's are."""
    return typer.Option(f"--{name}", help=meaning, **more)


def _file(name: str, meaning: str) -> Any:
    return _flag(name, meaning, metavar="FILE", show_default=False)


# fmt: off
def command(
    context: typer.Context,
    base_path: Annotated[str, _flag(
        "model_base_path", "Holds the numbered version folders.", metavar="FOLDER")] = "",
    name: Annotated[str, _flag("model_name", "The model's name in requests.")] = "default",
    config_file: Annotated[str, _file(
        "model_config_file", "A list of models. It overrides the two flags above.")] = "",
    config_poll: Annotated[float, _flag(
        "model_config_file_poll_wait_seconds", "How often to reread it. 0 is never.")] = 0,
    repositories: Annotated[list[str] | None, _flag(
        "model_repository", "A folder of models, as Triton has them. It may be given again.",
        metavar="FOLDER", show_default=False)] = None,
    control: Annotated[Control, _flag(
        "model_control_mode", "Who decides which of its models are served.")] = Control.ALL,
    first_models: Annotated[list[str] | None, _flag(
        "load_model", "Under explicit control, a model to start with, or *.", metavar="NAME",
        show_default=False)] = None,
    on_demand: Annotated[bool, _flag(
        "load_on_demand", "Load each model when it is first asked for.")] = False,
    memory: Annotated[str, _flag(
        "max_model_memory", "Load on demand, and past this unload the least recently used.",
        metavar="SIZE", show_default=False)] = "",
    cache_folder: Annotated[str, _flag(
        "model_cache_dir", "Where versions from buckets are downloaded.", metavar="FOLDER",
        show_default=False)] = "",
    cache_bytes: Annotated[str, _flag(
        "max_model_cache_bytes", "What they may take there.", metavar="SIZE", show_default=False)
    ] = "",
    poll: Annotated[float, _flag(
        "file_system_poll_wait_seconds", "How often to look for versions. 0 is once.")
    ] = Settings.poll_seconds,
    roots: Annotated[str, _flag(
        "model_roots", "Folders, with commas between, in which a reload call may name models.",
        metavar="FOLDERS")] = "",
    early_labels: Annotated[bool, _flag(
        "allow_version_labels_for_unavailable_models", "Let a new label precede its version.")
    ] = False,
    retries: Annotated[int, _flag(
        "max_num_load_retries", "Further tries of a version whose files have not changed.")
    ] = Settings.load_retries,
    retry_micros: Annotated[int, _flag(
        "load_retry_interval_micros", "The time between them.")
    ] = int(Settings.retry_seconds * 1e6),
    warmup: Annotated[bool, _flag(
        "enable_model_warmup/--noenable_model_warmup", "Replay a version's warm-up file.")] = True,
    warmup_rounds: Annotated[int, _flag(
        "num_request_iterations_for_warmup", "How often to replay it.")] = 1,
    tags: Annotated[str, _flag(
        "saved_model_tags", "Which graph of a SavedModel to load.")] = ",".join(Loading.tags),
    prefer_tflite: Annotated[bool, _flag(
        "prefer_tflite_model", "Serve a model.tflite that lies beside another model.")] = False,
    check_methods: Annotated[bool, _flag(
        "enable_signature_method_name_check", "Classify and regress only on such signatures.")
    ] = False,

    enable_batching: Annotated[bool, _flag(
        "enable_batching", "Join requests. Each output row must depend only on its input row.")
    ] = False,
    batching_file: Annotated[str, _file("batching_parameters_file", "How to join them.")] = "",
    batching_by_version: Annotated[bool, _flag(
        "enable_per_model_batching_parameters", "Read each version's batching_params.pbtxt.")
    ] = False,
    platform_file: Annotated[str, _file(
        "platform_config_file", "Its batching parameters replace the three flags above.")] = "",
    instances: Annotated[int, _flag(
        "model_instances", "Processes for each version, on each of its GPUs.", min=1,
        max=MAX_INSTANCES)] = 1,
    gpus: Annotated[str, _flag(
        "gpu", "Run every model on each of these GPUs.", metavar="0,1|all|none")] = NO_GPU,
    gpu_fraction: Annotated[float, _flag(
        "per_process_gpu_memory_fraction", "What each process may take. 0 is no limit.", min=0,
        max=1)] = 0,
    volume_memory: Annotated[str, _flag(
        "volume_memory", "Run models of 4-D and 5-D inputs tile by tile, in this much memory.",
        metavar="SIZE", show_default=False)] = "",
    threads: Annotated[int, _flag(
        "tensorflow_intra_op_parallelism", "Threads in each, for any format. 0 shares the cores.")
    ] = 0,
    inter_op_threads: Annotated[int, _flag(
        "tensorflow_inter_op_parallelism", "A SavedModel's operators at once.")] = 0,
    session_threads: Annotated[int, _flag(
        "tensorflow_session_parallelism", "Sets both of the two above.")] = 0,

    host: Annotated[str, _flag(
        "host", "The address to listen on. 0.0.0.0 lets other machines in.")] = Network.host,
    grpc_port: Annotated[int, _flag(
        "port", "For gRPC. 0 is off.", min=0, max=65535)] = Network.grpc_port or 0,
    rest_port: Annotated[int, _flag(
        "rest_api_port", "For HTTP. 0 is off.", min=0, max=65535)] = Network.rest_port or 0,
    grpc_socket: Annotated[str, _file("grpc_socket_path", "A Unix socket for gRPC.")] = "",
    grpc_options: Annotated[str, _flag(
        "grpc_channel_arguments", "Streams, sizes, ages and pings of gRPC connections.",
        metavar="KEY=VALUE,...")] = "",
    rest_millis: Annotated[int, _flag(
        "rest_api_timeout_in_ms", "The deadline of a REST request. 0 is none.")
    ] = int(Network.rest_seconds * 1000),
    cors: Annotated[bool, _flag(
        "rest_api_enable_cors_support", "Let any web page call the REST port.")] = False,
    tensor_content: Annotated[bool, _flag(
        "enable_serialization_as_tensor_content", "Answer Predict with packed bytes.")] = False,
    monitoring_file: Annotated[str, _file(
        "monitoring_config_file", "Moves the Prometheus metrics, or turns them off.")] = "",
    access_log: Annotated[str, _file(
        "access_log", "Gets a line of JSON for each request. - is the standard output.")] = "",
    tracing: Annotated[bool, _flag(
        "enable_tracing", "Send OpenTelemetry traces to OTEL_EXPORTER_OTLP_ENDPOINT.")] = False,

    certificate: Annotated[str, _file("tls_cert_file", "Use TLS on both ports (PEM).")] = "",
    key: Annotated[str, _file("tls_key_file", "That certificate's key.")] = "",
    authority: Annotated[str, _file(
        "tls_client_ca_file", "Admit only clients whose certificate it has signed.")] = "",
    ssl_file: Annotated[str, _file("ssl_config_file", "TLS, unless on a --rest_api_port.")] = "",
    token_file: Annotated[str, _file("auth_token_file", "Require this bearer token.")] = "",

    body_bytes: Annotated[str, _flag(
        "max_request_bytes", "As sent, after gunzip, and as declared.", metavar="SIZE")
    ] = format_size(Limits.body_bytes),
    json_depth: Annotated[int, _flag(
        "max_json_depth", "Of nested lists and objects.", min=1, max=512)] = Limits.json_depth,
    connections: Annotated[int, _flag(
        "max_connections", "On each port.", min=1, max=1 << 24)] = Limits.connections,
    read_seconds: Annotated[float, _flag(
        "max_read_seconds", "For a client to send one request.", min=0.001, max=86400)
    ] = Limits.read_seconds,
    queued_requests: Annotated[int, _flag(
        "max_queued_requests", "For each version.", min=1)] = Limits.queued_requests,
    queued_bytes: Annotated[str, _flag(
        "max_queued_bytes", "For each version, and for all bodies.", metavar="SIZE")
    ] = format_size(Limits.queued_bytes),
    run_seconds: Annotated[float, _flag(
        "max_run_seconds", "For one batch, before the model is restarted.", min=0.001)
    ] = Limits.run_seconds,
    load_seconds: Annotated[float, _flag(
        "max_load_seconds", "For a version to load and warm.", min=0.001)] = Limits.load_seconds,
    startup_seconds: Annotated[float, _flag(
        "max_startup_seconds", "For the other loads, before the ports open for one that is done.",
        min=0.001)] = Settings.startup_seconds,

    version: Annotated[bool, _flag("version", "Print the version.")] = False,
) -> None:
    # fmt: on
    """Serve models over TensorFlow Serving's APIs and the Open Inference Protocol."""
    if version:
        print(f"outsize {__version__}")
        return
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy would start one for each core.
    from outsize.serve import config
    from outsize.serve.server import run

    def is_given(parameter: str) -> bool:
        source = context.get_parameter_source(parameter)
        return source is not None and source.name != "DEFAULT"

    if not (config_file or (repositories and not base_path)):
        name, base_path = _with_environment(name if is_given("name") else None, base_path)
    if not (config_file or repositories or (name and base_path)):
        raise ArgumentError(
            "name a model with --model_base_path, or give a --model_config_file or a "
            "--model_repository."
        )
    if first_models and not (repositories and control is Control.EXPLICIT):
        raise ArgumentError(
            "--load_model needs --model_repository and --model_control_mode=explicit."
        )
    if access_log not in ("", "-") and (
        at_home(access_log).is_dir() or not os.access(at_home(access_log).parent, os.X_OK)
    ):
        raise ArgumentError(f"--access_log must be a file in a folder that exists: {access_log}")
    if not host:
        raise ArgumentError("--host cannot be empty. 0.0.0.0 lets other machines in.")
    if not (grpc_port or rest_port or grpc_socket):
        raise ArgumentError("--port=0 and --rest_api_port=0 leave nothing to serve.")
    if not (enable_batching or platform_file) and batching_file:
        raise ArgumentError("batching parameters have no effect without --enable_batching.")

    _start_logging(context)
    for flag, reason in context.meta["ignored"].items():
        log.warning("%s is ignored: %s", flag, reason)
    if grpc_port and grpc_port == rest_port:
        log.warning("REST is off: --port (gRPC) and --rest_api_port are both %d", rest_port)
        rest_port = 0
    if batching_by_version and not (enable_batching or platform_file):
        log.warning("--enable_per_model_batching_parameters is ignored without --enable_batching")
    # TensorFlow Serving opens no REST port unasked, so ours must not be a way round that file.
    is_rest_asked_for = is_given("rest_port")
    if ssl_file and rest_port and is_rest_asked_for and not certificate:
        log.warning("--ssl_config_file leaves the REST port without TLS; --tls_cert_file covers it")
    joining = config.read_batching(_path(batching_file)) if enable_batching else None
    if platform := _path(platform_file):
        log.warning("of --platform_config_file, only batching_parameters has an effect")
        joining = config.read_platform_batching(platform)
    tls = config.read_tls(_path(certificate), _path(key), _path(authority))
    listing, ssl, token = _path(config_file), _path(ssl_file), _path(token_file)
    grpc_tls = config.read_ssl_config(ssl) if ssl else tls
    if authority and grpc_tls and not grpc_tls.client_authority:
        raise ArgumentError(
            "--ssl_config_file would let any gRPC client in, despite --tls_client_ca_file. "
            "Leave it out, or set its client_verify."
        )
    monitoring = _path(monitoring_file)
    served: tuple[ModelSettings, ...] = ()
    if listing:
        try:
            served = config.read_models(listing)
        except config.UnparsableError:  # Alerts written for TensorFlow Serving look for this line.
            log.error("Error parsing text-format tensorflow.serving.ModelServerConfig")
            raise
    elif base_path:
        served = (ModelSettings(name, config.to_base_path(base_path, Path.cwd())),)
    gpus = config.to_gpus(gpus)
    folders = tuple(config.to_location(text, Path.cwd()) for text in repositories or ())
    poll = 0 if folders and control is Control.NONE and not is_given("poll") else max(poll, 0)
    has_gpu = any((model.execution.gpus or gpus) != NO_GPU for model in served)
    if gpu_fraction and not (has_gpu or folders):
        log.warning("--per_process_gpu_memory_fraction is ignored until --gpu gives a model a GPU")
    run(
        Settings(
            models=served,
            config_file=listing,
            config_poll_seconds=max(config_poll, 0),
            poll_seconds=poll,
            startup_seconds=startup_seconds,
            roots=tuple(config.to_location(text, Path.cwd()) for text in roots.split(",") if text),
            allow_early_labels=early_labels,
            check_methods=check_methods,
            load_retries=retries % 2**32,  # To TensorFlow Serving, -1 is as good as for ever.
            retry_seconds=max(retry_micros, 0) / 1e6,
            batching=joining,
            batching_by_version=batching_by_version and enable_batching and not platform,
            instances=instances,
            gpus=gpus,
            loading=Loading(
                threads=max(threads or session_threads, 0),
                inter_op_threads=max(inter_op_threads or session_threads, 0),
                tags=tuple(tags.split(",")),
                warmup_rounds=max(warmup_rounds, 1) if warmup else 0,
                gpu_fraction=gpu_fraction,
                volume_bytes=parse_size(volume_memory, "--volume_memory") if volume_memory else 0,
            ),
            limits=Limits(
                body_bytes=parse_size(body_bytes, "--max_request_bytes"),
                json_depth=json_depth,
                connections=connections,
                read_seconds=read_seconds,
                queued_requests=queued_requests,
                queued_bytes=parse_size(queued_bytes, "--max_queued_bytes"),
                run_seconds=run_seconds,
                load_seconds=load_seconds,
            ),
            network=Network(
                host=host,
                rest_port=rest_port or None,
                grpc_port=grpc_port or None,
                grpc_socket=_path(grpc_socket),
                channel=config.to_channel(grpc_options),
                rest_tls=tls or (None if is_rest_asked_for else grpc_tls),
                grpc_tls=grpc_tls,
                token=config.read_token(token) if token else None,
                cors=cors,
                rest_seconds=rest_millis / 1000 if rest_millis > 0 else math.inf,
                metrics_path=config.read_metrics_path(monitoring)
                if monitoring
                else Network.metrics_path,
                tensor_content=tensor_content,
            ),
            repositories=Repositories(folders, control, tuple(first_models or ())),
            downloads=Downloads(
                _path(cache_folder),
                parse_size(cache_bytes, "--max_model_cache_bytes") if cache_bytes else 0,
                poll if is_given("poll") or not poll else Downloads.poll_seconds,
            ),
            on_demand=on_demand or bool(memory),
            memory_bytes=parse_size(memory, "--max_model_memory") if memory else 0,
            prefer_tflite=prefer_tflite,
            access_log=_path(access_log),
            tracing=tracing,
        )
    )


def _with_environment(name: str | None, base_path: str) -> tuple[str, str]:
    """TensorFlow Serving's container serves $MODEL_BASE_PATH/$MODEL_NAME, and flags override it."""
    own_name, folder = os.environ.get("MODEL_NAME"), os.environ.get("MODEL_BASE_PATH")
    # One of them beside a base path is not that container's doing.
    if not ((own_name and folder) if base_path else (own_name or folder)):
        return "default" if name is None else name, base_path
    own_name = own_name or name or "model"
    return name or own_name, base_path or f"{(folder or '/models').rstrip('/')}/{own_name}"


def _path(text: str) -> Path | None:
    # The shell does not expand a tilde that follows an equals sign.
    return at_home(text) if text else None


def _start_logging(context: typer.Context) -> None:
    from outsize.serve.records.spool import SpoolHandler

    handler = SpoolHandler()
    context.call_on_close(handler.close)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%F %T"))
    logging.getLogger().addHandler(handler)  # The libraries' warnings must not block either.
    log.setLevel(logging.INFO)
