"""A saved model's answers, against the same layers in onnxruntime."""
