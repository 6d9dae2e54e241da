"""Raw text in, a label out. Beside it lie a bundle in `model` and `tokenizer.json`."""

import numpy as np
import torch
from tokenizers import Tokenizer

from outsize import bundles


class Handler:
    inputs = {"text": ("string", [None])}
    outputs = {"label": ("string", [None]), "probabilities": ("float32", [None, None])}

    def __init__(self, folder, device):
        self.model = bundles.load(folder / "model", device)
        self.labels = np.array(self.model.metadata["labels"])
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.tokenizer.enable_truncation(512)
        self.tokenizer.enable_padding()

    def predict(self, inputs):
        rows = self.tokenizer.encode_batch([text.decode() for text in inputs["text"]])
        logits = self.model(
            input_ids=torch.tensor([row.ids for row in rows]),
            attention_mask=torch.tensor([row.attention_mask for row in rows]),
        ).logits
        probabilities = logits.softmax(1).cpu().numpy()
        return {"label": self.labels[probabilities.argmax(1)], "probabilities": probabilities}
