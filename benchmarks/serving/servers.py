"""Start each contender on loopback, with the settings that suit it best."""

import contextlib
import http.client
import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from examples.concurrent_models import HOST, MODELS, free_ports

ROOT = Path(__file__).parents[2]
PEERS = Path(__file__).with_name("peers")
# MLServer's workers do not start on a later uvloop, and pip finds no versions of its
# instrumentation that agree unless it is told.
PACKAGES = {
    "triton": ["nvidia-pytriton==0.7.0", "transformers==5.27.1", "onnxruntime==1.32.0"],
    "mlserver": [
        "mlserver==1.7.1",
        "uvloop==0.21.0",
        "opentelemetry-instrumentation-fastapi==0.57b0",
        "opentelemetry-instrumentation-grpc==0.57b0",
    ],
}
BATCH = 64


@dataclass(frozen=True)
class Server:
    pid: int
    rest: int
    grpc: int

    def get(self, path: str) -> tuple[int, bytes]:
        with contextlib.closing(http.client.HTTPConnection(HOST, self.rest, timeout=30)) as client:
            client.request("GET", path)
            reply = client.getresponse()
            return reply.status, reply.read()


def outsize(folder: Path, names: tuple[str, ...] = MODELS, threads: int = 1):
    (rest, grpc), config = free_ports(), folder / "models.config"
    entries = "".join(f'config {{ name: "{name}" base_path: "{name}" }}' for name in names)
    config.write_text(f"model_config_list {{ {entries} }}")
    ready = [name for name in names if any((folder / name).iterdir())]
    flags = [f"--model_config_file={config}", "--enable_batching", f"--host={HOST}"]
    flags += [f"--rest_api_port={rest}", f"--port={grpc}"]
    flags.append(f"--tensorflow_intra_op_parallelism={threads}")
    return _running([sys.executable, "-m", "outsize", "serve", *flags], {}, rest, grpc, ready)


def triton(folder: Path):
    repository = Path(tempfile.mkdtemp(dir=folder))
    ports = 'input [{ name: "x" data_type: TYPE_FP32 dims: [1] }] '
    ports += 'output [{ name: "y" data_type: TYPE_FP32 dims: [1] }]'
    for name in MODELS:
        add_to_triton(shutil.copytree(folder / name, repository / name), "triton_model.py", ports)
    return triton_on(repository)


def add_to_triton(model: Path, program: str, ports: str) -> None:
    shutil.copy(PEERS / program, model / "1/model.py")
    (model / "config.pbtxt").write_text(
        f'backend: "python" max_batch_size: {BATCH} dynamic_batching {{}} {ports} '
        "instance_group [{ count: 1 kind: KIND_CPU }]"
    )


def triton_on(repository: Path):
    """The server from NVIDIA's wheel, with its Python back end and dynamic batching."""
    (rest, grpc), python = free_ports(), "{}.{}".format(*sys.version_info)
    packages = _environment("triton") / f"lib/python{python}/site-packages"
    home = packages / "pytriton/tritonserver"
    stub = "triton_python_backend_stub"
    if not (home / "backends/python" / stub).exists():
        shutil.copy(home / "python_backend_stubs" / python / stub, home / "backends/python")
    command = [home / "bin/tritonserver", f"--model-repository={repository}"]
    command += [f"--backend-directory={home / 'backends'}", "--allow-metrics=false"]
    command += [f"--http-address={HOST}", f"--http-port={rest}", "--http-thread-count=2"]
    command += [f"--grpc-address={HOST}", f"--grpc-port={grpc}"]
    libraries = f"{packages / 'nvidia_pytriton.libs'}:{sysconfig.get_config_var('LIBDIR')}"
    variables = {"LD_LIBRARY_PATH": libraries, "PYTHONHOME": sys.base_prefix}
    # The back end finds its packages through the first Python on the path.
    variables["PATH"] = f"{_environment('triton') / 'bin'}:{os.environ['PATH']}"
    return _running(command, variables, rest, grpc, [path.name for path in repository.iterdir()])


def mlserver(folder: Path):
    """Adaptive batching, in the server's own process, without logs or metrics."""
    (rest, grpc), repository = free_ports(), Path(tempfile.mkdtemp(dir=folder))
    settings = {"host": HOST, "http_port": rest, "grpc_port": grpc, "debug": False}
    settings |= {"parallel_workers": 0, "metrics_endpoint": None, "gzip_enabled": False}
    settings |= {"metrics_dir": str(repository / "m"), "environments_dir": str(repository / "e")}
    (repository / "settings.json").write_text(json.dumps(settings))
    for name in MODELS:
        model = {"name": name, "implementation": "mlserver_model.Chain"}
        model |= {"parameters": {"uri": str(folder / name / "1/model.pt2")}}
        model |= {"max_batch_size": BATCH // len(MODELS), "max_batch_time": 0.04}
        (repository / name).mkdir()
        (repository / name / "model-settings.json").write_text(json.dumps(model))
    command = [_environment("mlserver") / "bin/mlserver", "start", repository]
    return _running(command, {"PYTHONPATH": str(PEERS)}, rest, grpc)


def _environment(peer: str) -> Path:
    """Each peer gets one of its own, with the same torch as ours."""
    path, wanted = ROOT / f".venv-{peer}", " ".join(PACKAGES[peer])
    if not (path / "installed").exists() or (path / "installed").read_text() != wanted:
        torch = next(pin for pin in (ROOT / "constraints.txt").open() if pin.startswith("torch=="))
        subprocess.run([sys.executable, "-m", "venv", path], check=True)
        install = [path / "bin/pip", "install", "--quiet", torch.strip(), *PACKAGES[peer]]
        subprocess.run(install, check=True, stdout=sys.stderr)
        (path / "installed").write_text(wanted)
    return path


@contextlib.contextmanager
def _running(
    command: list, variables: dict[str, str], rest: int, grpc: int, names: Sequence[str] = MODELS
) -> Iterator[Server]:
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            command, env=os.environ | variables, stdout=log, stderr=log, process_group=0
        )
        try:
            server, deadline = Server(process.pid, rest, grpc), time.monotonic() + 180
            while not _is_ready(server, names):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    sys.exit(f"{command[0]} did not start:\n{log.read().decode()}")
                time.sleep(0.1)
            yield server
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _is_ready(server: Server, names: Sequence[str]) -> bool:
    try:
        return all(server.get(f"/v2/models/{name}/ready")[0] == 200 for name in names)
    except OSError:
        return False
