"""What the operator decides. `outsize --help` imports this, so it imports nothing slow."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

MAX_INSTANCES = 256
NO_GPU = "none"

Shape = tuple[int | None, ...]


@dataclass(frozen=True)
class Url:
    """A folder or an object in a bucket."""

    root: str
    """The bucket, such as "s3://models"."""
    key: str
    """With no slash at either end."""

    def __str__(self) -> str:
        return f"{self.root}/{self.key}".rstrip("/")

    def __truediv__(self, name: str) -> "Url":
        return Url(self.root, f"{self.key}/{name}".lstrip("/"))

    @property
    def parent(self) -> "Url":
        return Url(self.root, self.key.rpartition("/")[0])

    def is_relative_to(self, other: "Url") -> bool:
        return self.root == other.root and f"{self}/".startswith(f"{other}/")


Location = Path | Url


@dataclass(frozen=True)
class Batching:
    """Sizes count rows. The defaults are for a model that declares its rows independent."""

    batch_rows: int = 1000
    request_rows: int | None = None
    """A larger request is refused, and one within it is split to fit a batch. With None, any
    request is run whole."""
    queue_rows: int | None = None
    wait_seconds: float = 0
    """How long a request may wait for company while the model is idle."""
    allowed_sizes: tuple[int, ...] = ()
    pad: bool = False


@dataclass(frozen=True)
class Policy:
    """Serve the newest `count` versions, or all if None, out of `numbers` if there are any."""

    count: int | None = 1
    numbers: frozenset[int] = frozenset()
    is_given: bool = field(default=False, compare=False)
    """If not, a config.pbtxt may give another."""


@dataclass(frozen=True)
class Declared:
    """An input or an output, as a configuration gives it. The model's own fills what it lacks."""

    name: str
    dtype: str = ""
    """Such as "float32" or "string"."""
    shape: tuple[int | None, ...] | None = None
    """With the batch's axis, if there is one. None is any size."""


@dataclass(frozen=True)
class Contents:
    """What a configuration says of the model in each version folder."""

    file: str = ""
    """Its file or folder there. By default it is searched for."""
    inputs: tuple[Declared, ...] = ()
    """A PyTorch model's may have other names than its own: `NAME__0` and on, or any in order."""
    outputs: tuple[Declared, ...] = ()
    """If there are any, no others are served."""


@dataclass(frozen=True)
class Reshape:
    """An input or an output that has one shape for clients, and another for the model."""

    name: str
    outer: Shape
    inner: Shape


@dataclass(frozen=True)
class Execution:
    """One model's own way of running. Where it says nothing, the server's settings hold."""

    batching: Batching | None = None
    instances: int = 0
    threads: int = 0
    gpus: str = ""
    volume_bytes: int = 0
    contents: Contents = Contents()
    max_rows: int = 0
    """Of a request, whether or not requests are joined. 0 is no limit."""
    input_reshapes: tuple[Reshape, ...] = ()
    output_reshapes: tuple[Reshape, ...] = ()


@dataclass(frozen=True)
class RequestLog:
    prefix: Path
    """Of the names of its files."""
    rate: float


@dataclass(frozen=True)
class ModelSettings:
    name: str
    base_path: Location
    policy: Policy = Policy()
    labels: Mapping[str, int] = field(default_factory=dict)
    execution: Execution = Execution()
    request_log: RequestLog | None = None


class Control(StrEnum):
    """Who decides which of a repository's models are served. The last three are Triton's."""

    ALL = "all"
    """Each model that appears, until a client unloads it."""
    POLL = "poll"
    """Each model that appears."""
    NONE = "none"
    """Those that are there at start-up."""
    EXPLICIT = "explicit"
    """Those that the operator or a client names."""


@dataclass(frozen=True)
class Repositories:
    folders: tuple[Location, ...] = ()
    control: Control = Control.ALL
    first_models: tuple[str, ...] = ()
    """Under explicit control. "*" is all."""


@dataclass(frozen=True)
class Downloads:
    folder: Path | None = None
    max_bytes: int = 0
    """0 is most of the space that is free at first."""
    poll_seconds: float = 15
    """Longer than for a folder, since each listing is paid for."""
    quiet_seconds: float = 5
    """How long a version's objects must have been left alone before it loads."""


@dataclass(frozen=True)
class Gpu:
    number: int
    total_bytes: int


@dataclass(frozen=True)
class Loading:
    """What a model's process is told."""

    threads: int = 0
    """0 shares the cores out among the models."""
    inter_op_threads: int = 0
    tags: tuple[str, ...] = ("serve",)
    warmup_rounds: int = 1
    """How often the warm-up file is replayed. 0 ignores it."""
    gpu_fraction: float = 0
    """How much of its GPU's memory it may allocate. 0 is no limit."""
    gpu: Gpu | None = None
    volume_bytes: int = 0
    """The memory in which any model of volumes runs. With 0, only a bundle that records its
    training on volumes does, in the usual budget."""
    contents: Contents = Contents()


@dataclass(frozen=True)
class Limits:
    body_bytes: int = 64 << 20
    """Of a request: as sent, after gunzip, and as the tensors that it declares."""
    json_depth: int = 64
    connections: int = 4096
    """For each port."""
    read_seconds: float = 30
    """For a client to send a request once it has begun, or to take a reply."""
    queued_requests: int = 1024
    queued_bytes: int = 1 << 30
    run_seconds: float = 120
    """A model that spends longer on one batch is taken to hang."""
    load_seconds: float = 600


@dataclass(frozen=True)
class Tls:
    """Each is PEM text."""

    certificate: bytes
    key: bytes = field(repr=False)
    client_authority: bytes | None = None
    """If given, clients need a certificate that it has signed."""


@dataclass(frozen=True)
class Channel:
    """For each gRPC connection."""

    streams: int = 1024
    receive_bytes: int = 2**31 - 1
    send_bytes: int = 2**31 - 1
    idle_seconds: float = 620
    age_seconds: float = math.inf
    """Then the client is asked to connect again, and its calls have `grace_seconds` to finish."""
    grace_seconds: float = math.inf
    ping_seconds: float = 7200
    """Of silence, before the client is pinged."""
    ping_timeout_seconds: float = 20


@dataclass(frozen=True)
class Network:
    """A port of None is off. One of 0 is any that is free."""

    host: str = "127.0.0.1"
    rest_port: int | None = 8501
    grpc_port: int | None = 8500
    grpc_socket: Path | None = None
    channel: Channel = Channel()
    rest_tls: Tls | None = None
    grpc_tls: Tls | None = None
    token: bytes | None = field(default=None, repr=False)
    cors: bool = False
    rest_seconds: float = 30
    """From the last byte of a REST request to its answer."""
    metrics_path: str | None = "/monitoring/prometheus/metrics"
    tensor_content: bool = False


@dataclass(frozen=True)
class Settings:
    models: tuple[ModelSettings, ...]
    config_file: Path | None = None
    config_poll_seconds: float = 0
    poll_seconds: float = 1
    """0 scans the base paths only when the list of models is set."""
    startup_seconds: float = 10
    """How long the ports wait for the other loads, once there is something to serve."""
    roots: tuple[Location, ...] = ()
    """Where a reload call may point, besides the base paths that the operator has named."""
    allow_early_labels: bool = False
    check_methods: bool = False
    load_retries: int = 5
    retry_seconds: float = 60
    batching: Batching | None = None
    batching_by_version: bool = False
    instances: int = 1
    """For each version, on each of its GPUs."""
    gpus: str = NO_GPU
    """That, "all", or numbers with commas between."""
    loading: Loading = field(default_factory=Loading)
    limits: Limits = field(default_factory=Limits)
    network: Network = field(default_factory=Network)
    repositories: Repositories = Repositories()
    downloads: Downloads = Downloads()
    on_demand: bool = False
    """A model loads when it is first asked for."""
    memory_bytes: int = 0
    """Past this, the least recently used models unload until they are asked for. 0 is no limit."""
    prefer_tflite: bool = False
    access_log: Path | None = None
    """ "-" is the standard output."""
    tracing: bool = False

    @property
    def request_seconds(self) -> float:
        """How long to wait for a request that has begun, even if it has no deadline."""
        seconds = self.network.rest_seconds
        return seconds if seconds < math.inf else self.limits.run_seconds

    @property
    def drain_seconds(self) -> float:
        """For a stopping server's clients to send a request, have it run, and take the reply."""
        return 2 * self.limits.read_seconds + self.request_seconds
