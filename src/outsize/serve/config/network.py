"""The files and flags that say how the ports behave: TLS, the token, metrics, gRPC's options."""

import logging
import math
import re
from pathlib import Path
from typing import Any

from outsize.serve.access import server_context
from outsize.serve.codes import invalid, quoted
from outsize.serve.config.text import read_text, reading
from outsize.serve.settings import Channel, Network, Tls

log = logging.getLogger(__name__)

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
