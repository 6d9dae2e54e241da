"""Tiled volumes and the direct convolution against torch, onnxruntime and MONAI."""
