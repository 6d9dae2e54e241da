"""The bodies of status and metadata replies: protobuf's JSON, in which an int64 is a string."""

from collections.abc import Iterable
from typing import Any

from outsize.serve.model import VersionStatus
from outsize.serve.servable import Port
from outsize.serve.worker import Worker

_IRREGULAR_DTYPES = {"float16": "half", "float32": "float", "float64": "double"}


def describe_status(statuses: Iterable[VersionStatus]) -> dict[str, Any]:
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


def describe_metadata(model: str, worker: Worker) -> dict[str, Any]:
    signatures = {
        name: {
            "inputs": _describe_ports(signature.inputs),
            "outputs": _describe_ports(signature.outputs),
            "method_name": "tensorflow/serving/predict",
            "defaults": {},
        }
        for name, signature in worker.signatures.items()
    }
    return {
        "model_spec": {"name": model, "signature_name": "", "version": str(worker.version)},
        "metadata": {"signature_def": {"signature_def": signatures}},
    }


def _describe_ports(ports: Iterable[Port]) -> dict[str, Any]:
    return {
        port.name: {
            "dtype": "DT_" + _IRREGULAR_DTYPES.get(port.dtype, port.dtype).upper(),
            "tensor_shape": {
                "dim": [{"size": str(-1 if n is None else n), "name": ""} for n in port.shape],
                "unknown_rank": False,
            },
            "name": f"{port.name}:0",
        }
        for port in ports
    }
