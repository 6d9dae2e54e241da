"""The files and flags that say how the ports behave: TLS, the token, metrics, gRPC's options."""

import re
from pathlib import Path

from outsize.serve.access import server_context
from outsize.serve.codes import invalid, quoted
from outsize.serve.config.text import reading
from outsize.serve.settings import Network, Tls


def read_tls(certificate: Path | None, key: Path | None, authority: Path | None) -> Tls | None:
    if not (certificate or key or authority):
        return None
    if not (certificate and key):
        raise invalid("TLS needs both --tls_cert_file and --tls_key_file.")
    trusted = authority.read_bytes() if authority else None
    return _checked(Tls(certificate.read_bytes(), key.read_bytes(), trusted))


def read_ssl_config(path: Path) -> Tls:
    with reading(path, "SSLConfig") as config:
        if config.client_verify and not config.custom_ca:
            raise invalid("client_verify needs a custom_ca to verify against.")
        authority = config.custom_ca.encode() if config.client_verify else None
        return _checked(Tls(config.server_cert.encode(), config.server_key.encode(), authority))


def read_token(path: Path) -> bytes:
    token = path.read_bytes().removeprefix(b"\xef\xbb\xbf").strip()
    if not re.fullmatch(rb"[!-~]+", token):
        raise invalid(f"{path} must hold one token, in ASCII and without spaces.")
    return token


def read_metrics_path(path: Path) -> str | None:
    with reading(path, "MonitoringConfig") as config:
        route = config.prometheus_config.path or Network.metrics_path
        return f"/{route}".replace("//", "/", 1) if config.prometheus_config.enable else None


def to_grpc_options(text: str) -> tuple[tuple[str, int | str], ...]:
    options: list[tuple[str, int | str]] = []
    for pair in filter(None, map(str.strip, text.split(","))):
        key, equals, value = map(str.strip, pair.partition("="))
        if not (key and equals):
            raise invalid(f"--grpc_channel_arguments takes key=value pairs, not {quoted(pair)}.")
        options.append((key, int(value) if re.fullmatch("-?[0-9]+", value) else value))
    return tuple(options)


def _checked(tls: Tls) -> Tls:
    """gRPC would only say that it cannot bind."""
    server_context(tls)
    return tls
