"""Serve a pretrained model from raw text, or from JPEG bytes, and check it under batching.

It needs `pip install transformers pillow`, and downloads the model from Hugging Face. The model is
saved as it is, and a handler from `examples/handlers` goes beside it.

    python examples/pretrained.py text "A gripping film." "I want my money back."
    python examples/pretrained.py image cat.jpg --keep models/photos
"""

import argparse
import base64
import contextlib
import io
import json
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image, ImageOps
from torch.export import Dim

from outsize import bundles

HANDLERS = Path(__file__).with_name("handlers")
CLIENTS, ROUNDS, TOLERANCE = 8, 12, 1e-4


class Text:
    NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    SAMPLES = (
        "A gripping film.",
        "I want my money back.",
        "Slow at first, but the last half hour makes up for everything that came before it.",
        "The café scene is naïve, and the rest is worse.",
        "Two hours of my life that I shall never see again, and the seats were hard as well.",
        "Wonderful!",
        "It is neither as clever as it thinks nor as dull as the critics say.",
        "The cast is superb and the music lovely.",
    )

    def __init__(self) -> None:
        self.model = transformers.AutoModelForSequenceClassification.from_pretrained(self.NAME)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(self.NAME)

    def items(self, given: list[str]) -> dict[str, str]:
        return {text: text for text in given or self.SAMPLES}

    def tensors(self, text: str):
        return self.tokenizer(
            [text], return_tensors="pt", return_token_type_ids=False, truncation=True
        )

    def save(self, version: Path) -> None:
        example = self.tensors("An example.")
        free = dict.fromkeys(example, (Dim.AUTO, Dim.AUTO))
        save(self.model, example, free, version, "text.py")
        self.tokenizer.backend_tokenizer.save(str(version / "tokenizer.json"))


class Photo:
    NAME = "microsoft/resnet-50"

    def __init__(self) -> None:
        self.model = transformers.AutoModelForImageClassification.from_pretrained(self.NAME)
        self.processor = transformers.ConvNextImageProcessorPil.from_pretrained(self.NAME)

    def items(self, given: list[str]) -> dict[str, dict[str, str]]:
        files = {path: Path(path).read_bytes() for path in given} or dict(fractals())
        return {name: {"b64": base64.b64encode(data).decode()} for name, data in files.items()}

    def tensors(self, item: dict[str, str]):
        image = ImageOps.exif_transpose(Image.open(io.BytesIO(base64.b64decode(item["b64"]))))
        return self.processor(image.convert("RGB"), return_tensors="pt")

    def save(self, version: Path) -> None:
        save(self.model, {"pixel_values": torch.rand(1, 3, 224, 224)}, None, version, "image.py")


def fractals() -> Iterator[tuple[str, bytes]]:
    """JPEG files of several sizes, in grey and in colour."""
    for index, colour in enumerate(["", "red", "gold", "green", "teal", "blue", "violet", "tan"]):
        size, span = (300 + 40 * index, 400 - 20 * index), 1.5 / (index + 1)
        image = Image.effect_mandelbrot(size, (-0.7 - span, -span, span - 0.7, span), 20)
        file = io.BytesIO()
        (ImageOps.colorize(image, colour, "white") if colour else image).save(file, "JPEG")
        yield f"a {colour or 'grey'} fractal", file.getvalue()


def save(model, example, free, version: Path, handler: str) -> None:
    labels = [label for _, label in sorted(model.config.id2label.items())]
    bundles.save(
        model, example, version / "model", dynamic_shapes=free, metadata={"labels": labels}
    )
    shutil.copy(HANDLERS / handler, version / "handler.py")


@torch.no_grad()
def own_answer(task: Text | Photo, item) -> np.ndarray:
    return task.model(**task.tensors(item)).logits.softmax(1)[0].numpy()


@contextlib.contextmanager
def serving(base: Path) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        url = f"http://127.0.0.1:{(port := probe.getsockname()[1])}"
    flags = f"--model_base_path={base}", "--enable_batching", f"--rest_api_port={port}", "--port=0"
    with subprocess.Popen([sys.executable, "-m", "outsize", "serve", *flags]) as server:
        try:
            deadline = time.monotonic() + 180
            while not is_ready(url):
                if server.poll() is not None or time.monotonic() > deadline:
                    sys.exit("the server did not start")
                time.sleep(0.2)
            yield url
        finally:
            server.terminate()


def is_ready(url: str) -> bool:
    with contextlib.suppress(OSError):
        return fetch(f"{url}/v2/health/ready") is not None
    return False


def fetch(url: str, body: dict | None = None) -> str:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(url, body and json.dumps(body).encode(), timeout=60) as reply:
        return reply.read().decode()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("kind", choices=["text", "image"])
    parser.add_argument("items", nargs="*", help="sentences or image files; by default, samples")
    parser.add_argument("--keep", type=Path, help="a new folder, for outsize serve to use later")
    options = parser.parse_args()
    if options.keep and options.keep.exists():
        parser.error(f"{options.keep} exists already")
    task = Text() if options.kind == "text" else Photo()
    items = task.items(options.items)
    wanted = {name: own_answer(task, item) for name, item in items.items()}
    with tempfile.TemporaryDirectory() as scratch:
        task.save((base := options.keep or Path(scratch)) / "1")
        with serving(base) as url, ThreadPoolExecutor(CLIENTS) as pool:

            def ask(name: str) -> tuple[str, dict]:
                reply = fetch(f"{url}/v1/models/default:predict", {"instances": [items[name]]})
                return name, json.loads(reply)["predictions"][0]

            answers = list(pool.map(ask, [*items] * ROUNDS))
            metrics = fetch(f"{url}/monitoring/prometheus/metrics")
    for name, answer in answers[: len(items)]:
        print(f"{max(answer['probabilities']):4.0%} {answer['label']}: {name}")
    batches = sum(map(float, re.findall(r"outsize_batch_requests_count{.*} (\S+)", metrics)))
    worst = max(np.abs(answer["probabilities"] - wanted[name]).max() for name, answer in answers)
    print(f"{len(answers)} answers in {batches:.0f} batches, within {worst:.0e} of the model's own")
    sys.exit(bool(worst > TOLERANCE))


if __name__ == "__main__":
    main()
