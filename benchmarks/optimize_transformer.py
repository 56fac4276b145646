"""Run onnxruntime's transformer optimizer, which needs PyTorch: `optimize_transformer.py JSON OUT`.

The JSON is a list of the optimizer's positional arguments, of which the first is the model's file.
"""

import json
import sys

from onnxruntime.transformers.optimizer import optimize_model

arguments, destination = sys.argv[1:]
optimize_model(*json.loads(arguments)).save_model_to_file(destination)
