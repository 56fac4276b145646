"""The compiler's driver: from a model's source and options to programs that can run.

`Driver` is the entry point. It takes `Options` (from `choose_options`) and `InputTypes` (from the
model's declarations, the user's facts and `Assumptions`), and makes a `Specialization` for each way
in which the model is run. A `StateSpec` asks for a stateful one, and `StreamSpecialization` is the
counterpart for streams. Each builds its graph from the source, and hands it to the `GraphCompiler`
in `pipeline`, which runs the passes, the planner and the linker.

Other packages import only the names below, never the modules.
"""

from emery.compiler.assumptions import Assumptions
from emery.compiler.driver import Driver
from emery.compiler.input_types import InputTypes, resolve_aliases
from emery.compiler.options import (
    Config,
    Options,
    available_precision,
    choose_options,
    reporting_progress,
)
from emery.compiler.specialization import Specialization, StepInfo
from emery.compiler.state import StateSpec, initial_shape
from emery.compiler.stream import StreamSpecialization

__all__ = [
    "Assumptions",
    "Config",
    "Driver",
    "InputTypes",
    "Options",
    "Specialization",
    "StateSpec",
    "StepInfo",
    "StreamSpecialization",
    "available_precision",
    "choose_options",
    "initial_shape",
    "reporting_progress",
    "resolve_aliases",
]
