"""The benchmark's model, for Triton's Python back end: one run of the graph for each batch."""

from pathlib import Path

import numpy as np
import torch
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, args):
        torch.set_num_threads(1)
        path = Path(args["model_repository"], args["model_version"], "model.pt2")
        self.forward = torch.export.load(path).module().forward

    def execute(self, requests):
        parts = [triton.get_input_tensor_by_name(request, "x").as_numpy() for request in requests]
        with torch.no_grad():
            y = self.forward(torch.from_numpy(np.concatenate(parts)))["y"].numpy()
        responses, start = [], 0
        for part in parts:
            rows = y[start : (start := start + len(part))]
            responses.append(triton.InferenceResponse([triton.Tensor("y", rows)]))
        return responses
