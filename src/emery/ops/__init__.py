"""The operator definitions, one module per family. `OPERATORS` maps ONNX names to them.

Operators of other domains have a prefix, as in `ml:Scaler` and `microsoft:Gelu`. A family is
imported when one of its operators is first asked for.
"""

from emery.ops.registry import OPERATORS, custom_name

__all__ = ["OPERATORS", "custom_name"]
