import logging
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from outsize.errors import ArgumentError
from outsize.serve.settings import ModelSettings, Settings


def command(
    model_base_path: Annotated[
        str,
        typer.Option(
            "--model_base_path", metavar="FOLDER", help="Holds the numbered version folders."
        ),
    ],
    model_name: Annotated[
        str, typer.Option("--model_name", help="The model's name in URLs.")
    ] = "default",
    host: Annotated[
        str, typer.Option(help="The address to listen on. 0.0.0.0 lets other machines in.")
    ] = Settings.host,
    rest_api_port: Annotated[
        int, typer.Option("--rest_api_port", min=0, max=65535, help="The port for HTTP.")
    ] = Settings.rest_port,
    port: Annotated[
        int | None, typer.Option(help="The port for gRPC, which is not served. Accepted, unused.")
    ] = None,
    file_system_poll_wait_seconds: Annotated[
        float,
        typer.Option(
            "--file_system_poll_wait_seconds",
            min=0,
            help="How often to look for new versions. 0 looks only at start-up.",
        ),
    ] = Settings.poll_seconds,
    rest_api_timeout_in_ms: Annotated[
        int, typer.Option("--rest_api_timeout_in_ms", min=1, help="The deadline of a request.")
    ] = int(Settings.request_seconds * 1000),
    rest_api_max_body_bytes: Annotated[
        int,
        typer.Option(
            "--rest_api_max_body_bytes", min=1, help="The largest request, also after gunzip."
        ),
    ] = Settings.max_body_bytes,
) -> None:
    """Serve a model's newest version over TensorFlow Serving's REST API."""
    from outsize.serve.server import run

    if not (model_name and model_base_path and host):
        raise ArgumentError("--model_name, --model_base_path and --host cannot be empty.")
    if not rest_api_port:
        raise ArgumentError("--rest_api_port=0 turns REST off, which leaves nothing to serve.")
    if "://" in model_base_path:
        raise ArgumentError(f"{model_base_path} is not a local folder. Copy or mount it first.")
    # The shell does not expand a tilde that follows an equals sign.
    base_path = Path(model_base_path).expanduser()
    if base_path.is_file() or (base_path / "bundle.json").exists():
        raise ArgumentError(
            f"--model_base_path names the folder that holds the numbered versions, not {base_path}."
        )

    log = logging.getLogger("outsize")
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%F %T"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    if port:
        log.warning("gRPC is not served, so nothing listens on --port=%d", port)
    run(
        Settings(
            models=(ModelSettings(model_name, base_path),),
            host=host,
            rest_port=rest_api_port,
            poll_seconds=file_system_poll_wait_seconds,
            request_seconds=rest_api_timeout_in_ms / 1000,
            max_body_bytes=rest_api_max_body_bytes,
        )
    )
    # A normal exit would wait for any thread that is still inside a model or a load.
    sys.stdout.flush()
    os._exit(0)
