"""The DLRM's twin in onnxruntime, for Triton's Python back end: one run for each batch."""

from pathlib import Path

import numpy as np
import onnxruntime
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, args):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        path = Path(args["model_repository"], args["model_version"], "twin.onnx")
        self.session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])

    def execute(self, requests):
        parts = {
            name: [triton.get_input_tensor_by_name(each, name).as_numpy() for each in requests]
            for name in ("ids", "numeric")
        }
        [y] = self.session.run(None, {name: np.concatenate(part) for name, part in parts.items()})
        responses, start = [], 0
        for part in parts["ids"]:
            rows = y[start : (start := start + len(part)), None]
            responses.append(triton.InferenceResponse([triton.Tensor("y", rows)]))
        return responses
