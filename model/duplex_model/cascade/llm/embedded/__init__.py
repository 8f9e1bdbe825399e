"""A small Llama-style chat model, converted to ONNX and run in this process."""
