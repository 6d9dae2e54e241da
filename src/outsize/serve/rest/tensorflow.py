"""TensorFlow Serving's REST API."""

from outsize.serve.call import Call
from outsize.serve.codecs import (
    LIGHT_JSON_BYTES,
    LIGHT_JSON_VALUES,
    count_values,
    examples,
    predict_json,
)
from outsize.serve.descriptions import describe_models, describe_signatures, describe_status
from outsize.serve.rest.messages import Reply, Request, json_reply
from outsize.serve.servable import ModelSpec


async def predict(call: Call, spec: ModelSpec, request: Request) -> Reply:
    version = call.lease(spec, "predict")
    signature, inputs, by_row = await call.decode(
        len(request.body) > LIGHT_JSON_BYTES,
        predict_json.decode_request,
        *(request.body, version.interface, call.service.settings.limits.json_depth),
    )
    outputs = await version.scheduler.predict(signature, inputs)
    del inputs  # The reply may need the room.
    heavy = count_values(outputs) > LIGHT_JSON_VALUES
    return Reply(await call.run(heavy, predict_json.encode_reply, outputs, by_row))


async def classify(call: Call, spec: ModelSpec, request: Request) -> Reply:
    return await _run_examples(call, spec, request.body, examples.CLASSIFY)


async def regress(call: Call, spec: ModelSpec, request: Request) -> Reply:
    return await _run_examples(call, spec, request.body, examples.REGRESS)


async def status(call: Call, spec: ModelSpec, _: Request) -> Reply:
    return json_reply(describe_status(call.service.status(spec)))


async def metadata(call: Call, spec: ModelSpec, _: Request) -> Reply:
    version = call.service.find(spec)
    return json_reply(
        {
            "model_spec": {"name": spec.name, "signature_name": "", "version": str(version.number)},
            "metadata": {"signature_def": describe_signatures(version.interface)},
        }
    )


async def models(call: Call, *_: object) -> Reply:
    return json_reply(describe_models(call.service))


async def _run_examples(call: Call, spec: ModelSpec, body: bytes, method: str) -> Reply:
    version = call.lease(spec, examples.verb(method))
    settings = call.service.settings
    task, inputs = await call.decode(
        len(body) > LIGHT_JSON_BYTES // 8,
        examples.decode_json,
        *(body, method, settings.limits.json_depth),
    )
    examples.check_task(task, version.interface, settings.check_methods)
    outputs = await version.scheduler.predict(task.signature, inputs)
    heavy, rows = count_values(outputs) > LIGHT_JSON_VALUES, examples.count_examples(inputs)
    return Reply(await call.run(heavy, examples.encode_json, method, outputs, rows))
