"""From a method and a path to an action on a model."""

import re
from urllib.parse import unquote

from outsize.serve.codes import Code, ServingError, invalid, quoted
from outsize.serve.service import ModelSpec

_ROUTE = re.compile(
    r"/v1/models/(?P<name>[^/:]+)"
    r"(?:/versions/(?P<version>[0-9]{1,19})|/labels/(?P<label>[^/:]+))?"
    r"(?P<action>|/metadata|:predict|:classify|:regress)"
)
_USAGE = (
    "The routes are GET M, GET M/metadata and POST M:predict, "
    "where M is /v1/models/NAME or /v1/models/NAME/versions/NUMBER."
)


def parse_route(method: str, path: str) -> tuple[str, ModelSpec]:
    """`path` is still percent-encoded. The action is `status`, `metadata`, `predict` and so on."""
    route = _ROUTE.fullmatch(path)
    if route is None or method != ("POST" if route["action"].startswith(":") else "GET"):
        message = f"there is no route for {method} {quoted(path)}. {_USAGE}"
        raise invalid(message) if path.startswith("/v1/") else ServingError(Code.NOT_FOUND, message)
    version = None if route["version"] is None else int(route["version"])
    label = None if route["label"] is None else unquote(route["label"])
    return route["action"][1:] or "status", ModelSpec(unquote(route["name"]), version, label)
