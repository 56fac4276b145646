"""The compiler: from a model's source and options to executables.

`ModelCompiler` is the entry point. It has the model's `InputTypes` (from its declarations, the
user's facts and assumptions), gives its interface, and makes a `SpecializedGraph` for each way
in which the model is run. That hands its graph to the `GraphCompiler` in `pipeline`, which runs the
passes and the planner, has LLVM compile the kernels, and has `assembly` turn the plan into data.

Other packages import only the names below, never the modules.
"""

from emery.compiler.assembly import assemble
from emery.compiler.constants import ConstantPacker
from emery.compiler.input_types import InputTypes
from emery.compiler.model_compiler import ModelCompiler, specialize_for_types
from emery.compiler.native_runtime import runtime_code
from emery.compiler.pipeline import GraphCompiler
from emery.compiler.specialization import SpecializedGraph

__all__ = [
    "ConstantPacker",
    "GraphCompiler",
    "InputTypes",
    "ModelCompiler",
    "SpecializedGraph",
    "assemble",
    "runtime_code",
    "specialize_for_types",
]
