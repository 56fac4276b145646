"""Speed and start-up measurements against onnxruntime and OpenVINO."""
