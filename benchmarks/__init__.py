"""The race against other engines, and the models and inputs that it shares with the tests."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime would try to reach the network
