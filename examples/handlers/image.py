"""An image file's bytes in, a label out. Beside it lies a bundle in `model`."""

import io

import numpy as np
import torch
from PIL import Image, ImageOps

from outsize import bundles

MEAN, SPREAD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def pixels(data):
    """As for ImageNet: the shorter side becomes 256, and the middle 224 × 224 is kept."""
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")
    if max(image.size) > 20 * min(image.size):
        raise ValueError(f"an image of {image.width} × {image.height} is too narrow.")
    width, height = (side * 256 // min(image.size) for side in image.size)
    left, top = (width - 224) // 2, (height - 224) // 2
    middle = image.resize((width, height), Image.BICUBIC).crop((left, top, left + 224, top + 224))
    return ((np.asarray(middle, np.float32) / 255 - MEAN) / SPREAD).transpose(2, 0, 1)


class Handler:
    inputs = {"image": ("string", [None])}
    outputs = {"label": ("string", [None]), "probabilities": ("float32", [None, None])}

    def __init__(self, folder, device):
        self.model = bundles.load(folder / "model", device)
        self.labels = np.array(self.model.metadata["labels"])

    def predict(self, inputs):
        batch = torch.from_numpy(np.stack([pixels(data) for data in inputs["image"]]))
        probabilities = self.model(pixel_values=batch).logits.softmax(1).cpu().numpy()
        return {"label": self.labels[probabilities.argmax(1)], "probabilities": probabilities}
