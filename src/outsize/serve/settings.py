"""What the operator decides."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class ModelSettings:
    name: str
    base_path: Path


@dataclass(frozen=True)
class Settings:
    models: tuple[ModelSettings, ...]
    host: str = "127.0.0.1"
    rest_port: int = 8501
    poll_seconds: float = 1
    """0 scans the base paths only once."""
    request_seconds: float = 30
    """For a whole request, from its headers to its answer."""
    load_seconds: float = 600
    max_body_bytes: int = 64 << 20
    """Both as sent and after decompression."""
