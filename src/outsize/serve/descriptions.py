"""Status and metadata replies, as JSON values from which the gRPC messages are also built."""

from collections.abc import Iterable
from typing import Any

from google.protobuf import json_format

from outsize import __version__
from outsize.serve.codecs.inference import to_datatype
from outsize.serve.codecs.predict_proto import TYPES
from outsize.serve.schema import message_class, parse
from outsize.serve.servable import DEFAULT_SIGNATURE, Interface, ModelSpec, Port
from outsize.serve.service import Service
from outsize.serve.triton import DTYPES
from outsize.serve.versions.model import State, VersionStatus

_EXTENSIONS = ["binary_tensor_data", "model_configuration", "model_repository"]
_TRITON_TYPES = {dtype: name for name, dtype in DTYPES.items()}
SERVER_METADATA = {"name": "outsize", "version": __version__, "extensions": _EXTENSIONS}


def describe_status(statuses: Iterable[VersionStatus]) -> dict[str, Any]:
    """In protobuf's JSON, an int64 is a string."""
    return {
        "model_version_status": [
            {
                "version": str(status.version),
                "state": status.state.name,
                "status": {"error_code": status.code.name, "error_message": status.message},
            }
            for status in statuses
        ]
    }


def describe_models(service: Service) -> dict[str, Any]:
    return {
        "models": [
            {"name": name, "version_labels": {k: str(v) for k, v in model.settings.labels.items()}}
            | describe_status(model.statuses())
            for name, model in service.models.items()
        ]
    }


def describe_signatures(interface: Interface) -> dict[str, Any]:
    """A SignatureDefMap."""
    return {
        "signature_def": {
            name: {
                "inputs": _tensor_infos(signature.inputs),
                "outputs": _tensor_infos(signature.outputs),
                "method_name": signature.method,
                "defaults": {
                    port.name: _default(port) for port in signature.inputs if port.default
                },
            }
            for name, signature in interface.signatures.items()
        }
    }


def describe_inference_model(service: Service, spec: ModelSpec) -> dict[str, Any]:
    interface = service.find(spec).interface
    signature = interface.signature(DEFAULT_SIGNATURE)
    return {
        "name": spec.name,
        "versions": list(map(str, sorted(service.models[spec.name].available))),
        "platform": interface.platform,
        "inputs": list(map(_tensor_metadata, signature.inputs)),
        "outputs": list(map(_tensor_metadata, signature.outputs)),
    }


def describe_config(service: Service, spec: ModelSpec) -> Any:
    """Triton's ModelConfig: the config.pbtxt, if there is one, completed from the model."""
    interface, found = service.find(spec).interface, service.models[spec.name].source.config
    signature = interface.signature(DEFAULT_SIGNATURE)
    config = message_class("inference.ModelConfig")(platform=interface.platform)
    if found:
        config.MergeFrom(found.message)
    config.name = spec.name
    for declared, ports in ((config.input, signature.inputs), (config.output, signature.outputs)):
        for port in () if declared else ports:
            dims = _tensor_metadata(port)["shape"][bool(config.max_batch_size) :]
            declared.add(name=port.name, data_type=_TRITON_TYPES[port.dtype], dims=dims)
    return config


def config_as_json(config: Any) -> dict[str, Any]:
    """Triton writes sizes as numbers, where protobuf's JSON has strings."""
    described = json_format.MessageToDict(
        config, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )
    for port in (*described["input"], *described["output"]):
        port["dims"] = list(map(int, port["dims"]))
        if "reshape" in port:
            port["reshape"]["shape"] = list(map(int, port["reshape"]["shape"]))
    return described


def describe_repository(service: Service, only_ready: bool) -> list[dict[str, str]]:
    """Triton's index, which its clients use to list models."""
    states = {State.AVAILABLE: "READY", State.END: "UNAVAILABLE"}
    entries = []
    for name, model in service.models.items():
        reason = "it loads on demand" if model.is_asleep else str(model.fault or "")
        entries += [
            {
                "name": name,
                "version": str(status.version),
                "state": states.get(status.state, status.state.name),
                "reason": status.message or reason,
            }
            for status in model.statuses()
        ] or [{"name": name} | ({"state": "UNAVAILABLE", "reason": reason} if reason else {})]
    entries += [
        {"name": name, "state": "UNAVAILABLE", "reason": "unloaded"}
        for name in service.repository.found
        if name not in service.models
    ]
    return [entry for entry in entries if not only_ready or entry.get("state") == "READY"]


def _tensor_infos(ports: Iterable[Port]) -> dict[str, Any]:
    return {
        port.name: {
            "dtype": TYPES[port.dtype].name,
            "tensor_shape": {
                "dim": [{"size": str(size), "name": ""} for size in _sizes(port)],
                "unknown_rank": port.shape is None,
            },
            "name": port.node or f"{port.name}:0",
        }
        for port in ports
    }


def _default(port: Port) -> dict[str, Any]:
    tensor = parse("tensorflow.TensorProto", port.default)
    return json_format.MessageToDict(tensor, preserving_proto_field_name=True)


def _tensor_metadata(port: Port) -> dict[str, Any]:
    shape = [-1] if port.shape is None else _sizes(port)
    return {"name": port.name, "datatype": to_datatype(port.dtype), "shape": shape}


def _sizes(port: Port) -> list[int]:
    return [-1 if size is None else size for size in port.shape or ()]
