"""The built-in models. Each is `RecordModel` around its own way of combining a row's features."""
