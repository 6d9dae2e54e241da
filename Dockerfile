# `outsize serve`, with the conventions of TensorFlow Serving's image. See docs/deploying.md.
FROM python:3.11-slim

ARG EXTRAS=cloud,images,onnx,tensorflow,tflite,tracing
COPY LICENSE README.md constraints.txt pyproject.toml /outsize/
COPY src /outsize/src
RUN pip install --no-cache-dir --constraint /outsize/constraints.txt "/outsize[${EXTRAS}]" \
    && rm -r /outsize \
    && useradd --create-home --uid 10001 outsize \
    && mkdir /models

USER 10001
ENV MODEL_BASE_PATH=/models MODEL_NAME=model
EXPOSE 8500 8501
ENTRYPOINT ["outsize", "serve", "--host=0.0.0.0"]
