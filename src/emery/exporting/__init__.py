"""Write a model as a native library, which needs no Python.

The plan, the kernels and the executor are those that Python runs. What Python does around them is
generated as code too, in `library`, so no C compiler is needed.
"""

from emery.exporting.files import Exported, export
from emery.exporting.plans import Form
from emery.exporting.targets import named_target

__all__ = ["Exported", "Form", "export", "named_target"]
