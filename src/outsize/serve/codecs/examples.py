"""Classify and regress, over REST and gRPC: a prediction on a list of tf.Example."""

import io
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from outsize.serve.codecs.json_arrays import LongList, flatten, parse_json, spell, to_array, write
from outsize.serve.codecs.predict_json import signature_name
from outsize.serve.codecs.predict_proto import Answerer, to_spec
from outsize.serve.codecs.raw import OBJECT_BYTES, Budget, from_values
from outsize.serve.codes import Code, ServingError, invalid, quoted
from outsize.serve.schema import message_class, parse
from outsize.serve.servable import DEFAULT_SIGNATURE, Array, Arrays, Interface, ModelSpec, Signature

CLASSIFY = "tensorflow/serving/classify"
REGRESS = "tensorflow/serving/regress"

_INPUT = "inputs"
_OUTPUTS = {CLASSIFY: {"classes", "scores"}, REGRESS: {"outputs"}}


class Task(NamedTuple):
    method: str
    signature: str


class Request(NamedTuple):
    spec: ModelSpec
    tasks: tuple[Task, ...]
    inputs: Arrays


def verb(method: str) -> str:
    return method.rpartition("/")[2]


def check_task(task: Task, interface: Interface, check_method: bool) -> None:
    def fits(signature: Signature) -> bool:
        return (
            [(port.name, port.dtype) for port in signature.inputs] == [(_INPUT, "string")]
            and _OUTPUTS[task.method].issuperset(signature.output_names)
            and not (check_method and signature.method != task.method)
        )

    if not fits(interface.signature(task.signature, missing=Code.INVALID_ARGUMENT)):
        others = ", ".join(name for name, found in interface.signatures.items() if fits(found))
        remedy = f"Set signature_name to one of {others}" if others else "Use predict"
        raise invalid(f"{quoted(task.signature)} is no {verb(task.method)} signature. {remedy}.")


def decode_json(body: bytes, method: str, max_depth: int, max_bytes: int) -> tuple[Task, Arrays]:
    request = parse_json(body, max_depth)
    if not isinstance(request, dict) or not isinstance(request.get("examples"), list | LongList):
        raise invalid('the request must be an object with a list of "examples".')
    examples = [_to_example(features) for features in request["examples"]]
    context = _to_example(request.get("context", {}))
    return Task(method, signature_name(request)), _to_inputs(examples, context, max_bytes)


def decode_proto(data: bytes, method: str | None, max_bytes: int) -> Request:
    """With no `method`, a MultiInferenceRequest."""
    if method:
        request = parse("tensorflow.serving.ExamplesRequest", data)
        asked = [(method, request.model_spec)]
    else:
        request = parse("tensorflow.serving.MultiInferenceRequest", data)
        asked = [(task.method_name, task.model_spec) for task in request.tasks]
    tasks = tuple(Task(method, spec.signature_name or DEFAULT_SIGNATURE) for method, spec in asked)
    if len({spec.name for _, spec in asked}) != 1:
        raise invalid("there must be at least one task, and all must name the same model.")
    versions = {to_spec(spec) for _, spec in asked[1:] if spec.WhichOneof("choice")}
    if versions - {to_spec(asked[0][1])}:
        raise invalid("a task names another version than the first task does.")
    if len({task.signature for task in tasks}) != len(tasks):
        raise invalid("two tasks name the same signature.")
    for task in tasks:
        if task.method not in _OUTPUTS:
            message = f"a task's method is {CLASSIFY} or {REGRESS}, not {quoted(task.method)}."
            raise ServingError(Code.UNIMPLEMENTED, message)
    given = getattr(request.input, request.input.WhichOneof("kind") or "example_list")
    return Request(
        to_spec(asked[0][1]), tasks, _to_inputs(given.examples, given.context, max_bytes)
    )


def encode_json(method: str, outputs: Arrays, rows: int) -> bytes:
    text = io.BytesIO()
    text.write(b'{"results": ')
    if method == REGRESS:
        write(text, _values(outputs, rows), "outputs")
    else:
        for index, (labels, scores) in enumerate(_classes(outputs, rows)):
            pairs = zip(map(json.dumps, labels), spell(scores, "scores"), strict=True)
            listed = ", ".join(f"[{label}, {score}]" for label, score in pairs)
            text.write(f"{', ' if index else '['}[{listed}]".encode())
        text.write(b"]")
    text.write(b"}\n")
    return text.getvalue()


def encode_proto(
    answers: Sequence[tuple[str, Answerer, Arrays]], rows: int, is_multiple: bool
) -> bytes:
    """`answers` has the method, model and outputs of each task."""
    reply = message_class("tensorflow.serving.MultiInferenceResponse")()
    for method, answerer, outputs in answers:
        kind = "regression" if method == REGRESS else "classification"
        if is_multiple:
            holder = reply.results.add()
            result = getattr(holder, f"{kind}_result")
        else:
            reply = holder = message_class(f"tensorflow.serving.{kind.title()}Response")()
            result = holder.result
        answerer.fill(holder.model_spec)
        if method == REGRESS:
            for value in _values(outputs, rows).tolist():
                result.regressions.add(value=value)
            continue
        for labels, scores in _classes(outputs, rows):
            classes = result.classifications.add().classes
            for label, score in zip(labels, scores.tolist(), strict=True):
                classes.add(label=label, score=score)
    return bytes(reply.SerializeToString())


def count_examples(inputs: Arrays) -> int:
    return len(inputs[_INPUT])


def _to_inputs(examples: Sequence[bytes], context: bytes, max_bytes: int) -> Arrays:
    if not examples:
        raise invalid("there are no examples.")
    Budget(max_bytes).pay((len(context) + OBJECT_BYTES) * len(examples), "examples")
    # Serialized messages merge when they are concatenated, and the later one wins.
    return {_INPUT: from_values([context + example for example in examples], "string", _INPUT)}


def _to_example(features: Any) -> bytes:
    if not isinstance(features, dict):
        raise invalid("an example, or the context, must be an object of features.")
    example = message_class("tensorflow.Example")()
    for name, value in features.items():
        shape, flat = flatten(value.whole() if type(value) is LongList else value, name)
        if len(shape) > 1:
            raise invalid(f"feature {quoted(name)} must be a value or a flat list.")
        types = set(map(type, flat))
        try:
            feature = example.features.feature[name]
        except ValueError:
            raise invalid(f"the name of feature {quoted(name)} is not valid Unicode.") from None
        if types & {str, dict}:
            feature.bytes_list.value.extend(to_array(flat, "string", name))
        elif float in types:
            feature.float_list.value.extend(to_array(flat, "float32", name).tolist())
        elif flat:
            feature.int64_list.value.extend(to_array(flat, "int64", name).tolist())
    return bytes(example.SerializeToString())


def _values(outputs: Arrays, rows: int) -> Array:
    values = outputs["outputs"]
    if values.dtype != "float32" or values.shape not in ((rows,), (rows, 1)):
        raise invalid(f"the model gives {list(values.shape)} values, not one float per example.")
    return values.reshape(rows)


def _classes(outputs: Arrays, rows: int) -> Iterator[tuple[list[str], Array]]:
    """Each example's labels and scores. Where the model gives none, they are empty or 0."""
    shape = next(iter(outputs.values())).shape
    for name, array in outputs.items():
        dtype = "float32" if name == "scores" else object
        if array.dtype != dtype or array.shape != shape or shape[:-1] != (rows,):
            raise invalid(f'the model gives {list(array.shape)} "{name}", not a row per example.')
    zeros = from_values([0] * shape[1], "float32", "scores")
    labels = outputs.get("classes", [[b""] * shape[1]] * rows)
    return (
        ([label.decode(errors="replace") for label in row], scores)
        for row, scores in zip(labels, outputs.get("scores", [zeros] * rows), strict=True)
    )
