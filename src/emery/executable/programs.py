"""A plan as plain data: its stages, the size programs that bind them, and its constants.

The values that pass between stages (inputs, outputs and external buffers) are known by number.
"""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from emery.base.types import TensorType, Type

# The kinds of failure of a size program.
MISMATCH, GUARD, LIMIT = "mismatch", "guard", "limit"


class LayoutArgument(IntEnum):
    """The leading arguments of a segment's size program. All but the first are addresses."""

    THREADS = 0
    ARENA = 1
    FAULT_RECORD = 2
    PROGRAM = 3  # Its own words and workspace, with which the executor runs its phases.
    WORKSPACE = 4
    GROWABLE_SLOTS = 5  # Their `SlotWord`s.
    COUNT = 6


class SizeProgram(NamedTuple):
    """Instructions that compute and check sizes. `native/size_interpreter.py` runs them.

    A run works in one array of 64-bit words: the caller's arguments, the values of `symbols`, the
    results from `results_at`, and from `values_at` the value of each instruction.

    Attributes:
        failures: for each instruction that checks something, its number, its kind of failure, and
            the parts of its message, in which an integer stands for that instruction's value.
    """

    words: np.ndarray
    symbols: list[str]
    results_at: int
    values_at: int
    workspace_words: int
    failures: list[list[Any]]


class SegmentData(NamedTuple):
    """Steps that the executor runs in one call.

    The arguments of `layout` are the `LayoutArgument`s, and the addresses of `kernels` and
    `constants`. Its results are the arena's bytes, the bytes of that and of `created` together, the
    shapes of `created`, the bytes of the scratch and of each slot, the shapes of `grown` from
    `grown_at`, the values of `new_symbols` from `symbols_at`, the buffers' addresses from
    `buffers_at`, and the step table from `table_at`. The caller fills in the addresses of
    `externals`.

    Attributes:
        steps: each step's name and origins.
        kernels: symbols in the executable's code.
        constants: indices into the program's.
        created: the externals that the caller must allocate: each one's number, dtype and rank.
        grown: the values that are left in growable slots, since their shapes depend on data: each
            one's number, dtype, rank and slot.
        new_symbols: those that its steps bind.
        shares_symbols: whether a later stage may need `new_symbols`.
        updated: the externals that are written even if they exist already.
        checks: by step, the check that words the error if the step reports a broken requirement.
    """

    steps: list[list[Any]]
    layout: SizeProgram
    grown_at: int
    symbols_at: int
    buffers_at: int
    table_at: int
    kernels: list[str]
    constants: list[int]
    externals: list[int]
    created: list[list[Any]]
    grown: list[list[Any]]
    new_symbols: list[str]
    shares_symbols: bool
    updated: list[int]
    slot_count: int
    growable_slot_count: int
    checks: dict[int, SizeProgram]


class LiveObject(NamedTuple):
    """What exists only in this process: a oneDNN partition, or a graph that is built at run time.

    An executable that holds one cannot be stored.
    """

    value: Any


class Variables(NamedTuple):
    """An attribute that stands for the model's variables, with their initial values."""

    initial: dict[Any, np.ndarray]


class NumpyStepData(NamedTuple):
    """One call of an operator's NumPy implementation.

    Attributes:
        label: the node as error messages describe it.
        outputs: each result's number, dtype and rank. A boxed one has None for both.
        new_symbols: the data-dependent sizes that it binds: each one's name, result and axis.
        shapes: computes the results' shapes, one after the other, and then the bytes that must fit
            in memory.
        check: checks the requirements whose last symbol this step binds.
    """

    name: str
    nodes: list[str]
    label: str
    operator: str | LiveObject
    executor: str
    attributes: dict[str, Any]
    is_random: bool
    inputs: list[int | None]
    outputs: list[list[Any]]
    new_symbols: list[list[Any]]
    shapes: SizeProgram
    check: SizeProgram | None


class SizeTensorData(NamedTuple):
    """A stage that makes a tensor whose elements are sizes."""

    value: int
    dtype: np.dtype
    shape: tuple[int, ...]
    elements: SizeProgram


Stage = SegmentData | NumpyStepData | SizeTensorData


class ProgramData(NamedTuple):
    """The stages that compute a graph's outputs.

    Attributes:
        input_types: as the program takes them, which for a KV cache may be a wider dtype.
        aliased_outputs: those that may share memory with an input, a constant or another output.
        constants: bytes, in order of first use.
        constant_values: the constants that are values too: the index and the type of each, or for
            strings the array itself.
        random_states: the values that hold a generator's key and counter, each with its node's
            seed or None. They last from call to call.
        finished: for each stage, the values that no later one needs.
    """

    value_count: int
    inputs: dict[str, int]
    input_types: dict[str, Type]
    outputs: dict[str, int]
    aliased_outputs: list[str]
    constants: list[np.ndarray]
    constant_values: dict[int, tuple[int, TensorType] | np.ndarray]
    random_states: dict[int, Any]
    stages: list[Stage]
    finished: list[list[int]]


class BodyData(NamedTuple):
    """An attribute that stands for the body of a control-flow node, as a program of its own.

    Attributes:
        symbols: the body's own: each one's name, and the argument and axis that give its value.
        check: checks the requirements that the symbols determine on entry.
    """

    program: ProgramData
    symbols: list[list[Any]]
    check: SizeProgram
    output_types: list[Type]
