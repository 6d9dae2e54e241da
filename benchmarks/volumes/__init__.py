"""Tiled volumes and our convolutions against OpenVINO, torch, onnxruntime and MONAI."""
