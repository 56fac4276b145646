"""Speed and start-up measurements against Emery's peers: chiefly onnxruntime and OpenVINO."""
