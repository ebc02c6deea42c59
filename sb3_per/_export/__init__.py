"""A trained agent as one ONNX file, which acts as the model's ``predict`` does."""
