"""Sound in, sound out: the engines of Duplex Server. Nothing here knows of sockets or wire formats."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or ONNX Runtime keeps a device id, and reports to its makers
