"""Read a command line that was written for TensorFlow Serving."""

from collections.abc import Container
from typing import Any

from typer.core import TyperCommand

from outsize.errors import ArgumentError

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
            *("num_tflite_pools", "prefer_tflite_model", "tensorflow_session_config_file"),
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


class ServeCommand(TyperCommand):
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
