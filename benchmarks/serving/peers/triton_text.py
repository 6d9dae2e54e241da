"""The text classifier, for Triton's Python back end: Hugging Face's own model, once for a batch."""

from pathlib import Path

import numpy as np
import torch
import triton_python_backend_utils as triton
from tokenizers import Tokenizer
from transformers import AutoModelForSequenceClassification


class TritonPythonModel:
    def initialize(self, args):
        folder = Path(args["model_repository"], args["model_version"])
        self.model = AutoModelForSequenceClassification.from_pretrained(folder)
        self.labels = np.array([label for _, label in sorted(self.model.config.id2label.items())])
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.tokenizer.enable_truncation(512)
        self.tokenizer.enable_padding()

    def execute(self, requests):
        parts = [triton.get_input_tensor_by_name(each, "text").as_numpy() for each in requests]
        rows = self.tokenizer.encode_batch([text.decode() for text in np.concatenate(parts)[:, 0]])
        with torch.inference_mode():
            logits = self.model(
                input_ids=torch.tensor([row.ids for row in rows]),
                attention_mask=torch.tensor([row.attention_mask for row in rows]),
            ).logits
        responses, start = [], 0
        for part in parts:
            own = logits[start : (start := start + len(part))].softmax(1).numpy()
            labels = self.labels[own.argmax(1), None].astype(object)
            outputs = [triton.Tensor("label", labels), triton.Tensor("probabilities", own)]
            responses.append(triton.InferenceResponse(outputs))
        return responses
