"""Write a model as a native library, which needs no Python.

The plan, the kernels and the executor are those that Python runs. What Python does around them is
generated as code too, in `library`, so no C compiler is needed.
"""

from emery.export.files import Exported, export_model
from emery.export.plans import Form
from emery.export.targets import named_target

__all__ = ["Exported", "Form", "export_model", "named_target"]
