"""The built-in models on files of mixed columns, against LightGBM."""
