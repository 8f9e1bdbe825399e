"""The engines of Duplex Server: audio in, audio out. Nothing here depends on sockets or wire formats."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or ONNX Runtime keeps a device id, and reports to its makers
