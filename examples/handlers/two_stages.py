"""JPEG bytes go through two models in turn: the bundles in `first` and `second`."""

import io

import numpy as np
import torch
from PIL import Image

from outsize import bundles


class Handler:
    inputs = {"x": ("string", [None, 1])}
    outputs = {"y": ("float32", [None, 1])}

    def __init__(self, folder, device):
        self.first = bundles.load(folder / "first", device)
        self.second = bundles.load(folder / "second", device)

    def predict(self, inputs):
        images = [np.asarray(Image.open(io.BytesIO(data))) for data in inputs["x"][:, 0]]
        return self.second(self.first(torch.from_numpy(np.stack(images))))
