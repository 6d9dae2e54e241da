"""TensorFlow Serving's REST API."""

__all__: list[str] = []
