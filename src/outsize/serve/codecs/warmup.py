"""TensorFlow Serving's warm-up file: a TFRecord file of logged requests."""

import struct
from collections.abc import Iterator
from pathlib import Path

from outsize.serve.codecs import examples, predict_proto
from outsize.serve.codes import Code, ServingError, invalid
from outsize.serve.schema import parse
from outsize.serve.servable import Arrays

_FILE = "assets.extra/tf_serving_warmup_requests"
_MAX_RECORDS = 1000
_MAX_BYTES = 2**31  # As protobuf's own limit. The file is the operator's, not a client's.
# A record is its length and a checksum, then its data and a checksum. The checksums are not read:
# a request that still parses and runs warms the model just as well.
_HEADER, _FOOTER_BYTES = struct.Struct("<Q4x"), 4
_METHODS = {"classify_log": examples.CLASSIFY, "regress_log": examples.REGRESS}


def read_warmup(folder: Path) -> Iterator[tuple[str, Arrays, tuple[str, ...]]]:
    """The signature, inputs and wanted outputs of each request, if there is a file."""
    if not (folder / _FILE).exists():
        return
    for record in split_records((folder / _FILE).read_bytes()):
        log = parse("tensorflow.serving.PredictionLog", record)
        if (kind := log.WhichOneof("kind")) is None:
            raise ServingError(Code.UNIMPLEMENTED, "a record is not a request of a known kind.")
        data = getattr(log, kind).request
        if kind == "predict_log":
            yield predict_proto.decode_request(data, _MAX_BYTES)[1:]
        else:
            request = examples.decode_proto(data, _METHODS.get(kind), _MAX_BYTES)
            yield from ((task.signature, request.inputs, ()) for task in request.tasks)


def split_records(data: bytes) -> list[bytes]:
    records: list[bytes] = []
    at = 0
    while at + _HEADER.size <= len(data):
        if len(records) == _MAX_RECORDS:
            raise invalid(f"it has over {_MAX_RECORDS} records.")
        start = at + _HEADER.size
        end = start + _HEADER.unpack_from(data, at)[0]
        records.append(data[start:end])
        at = end + _FOOTER_BYTES
    if at != len(data):
        raise ServingError(Code.DATA_LOSS, "it is cut short, or is not a plain TFRecord file.")
    return records
