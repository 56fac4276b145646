"""onnxruntime's exceptions, and the mapping from Emery's errors to them."""

import re

from emery.base import errors


class Fail(errors.Error):
    """Any failure that has no class of its own."""


class InvalidArgument(errors.Error):
    """A run was given a bad feed or output name."""


class NoSuchFile(errors.Error):
    """The model's path does not exist."""


class NoModel(errors.Error):
    """Never raised; it exists for programs that import it."""


class EngineError(errors.Error):
    """Never raised; it exists for programs that import it."""


class RuntimeException(errors.Error):
    """Never raised; it exists for programs that import it."""


class InvalidProtobuf(errors.Error):
    """The model cannot be read as ONNX."""


class ModelLoaded(errors.Error):
    """Never raised; it exists for programs that import it."""


class NotImplemented(errors.Error):
    """Emery lacks this feature of onnxruntime."""


class InvalidGraph(errors.Error):
    """The model has an unsupported operator or mismatched types."""


class EPFail(errors.Error):
    """Never raised; it exists for programs that import it."""


class NotFound(errors.Error):
    """Never raised; it exists for programs that import it."""


class ModelLoadCanceled(errors.Error):
    """Never raised; it exists for programs that import it."""


class ModelRequiresCompilation(errors.Error):
    """Never raised; it exists for programs that import it."""


class DeviceReset(errors.Error):
    """Never raised; it exists for programs that import it."""


_CODES: dict[type[errors.Error], str] = {
    Fail: "1 : FAIL",
    InvalidArgument: "2 : INVALID_ARGUMENT",
    NoSuchFile: "3 : NO_SUCHFILE",
    InvalidProtobuf: "7 : INVALID_PROTOBUF",
    NotImplemented: "9 : NOT_IMPLEMENTED",
    InvalidGraph: "10 : INVALID_GRAPH",
}
# In onnxruntime these operators report an invalid argument, where other nodes just fail.
_CHECK_ARGUMENTS = re.compile(r"\b(Gather|GatherND|ScatterElements|ScatterND|Expand)\b")


def make_error(kind: type[errors.Error], cause: object) -> errors.Error:
    """Build an exception with a message in onnxruntime's format."""
    return kind(f"[ONNXRuntimeError] : {_CODES[kind]} : {cause}")


def from_load_error(error: errors.Error) -> errors.Error:
    is_invalid = isinstance(error, errors.UnsupportedOperatorError | errors.DtypeMismatchError)
    return make_error(InvalidGraph if is_invalid else Fail, error)


def from_run_error(error: errors.Error) -> errors.Error:
    is_bad_feed = isinstance(error, errors.VariableNotFoundError | errors.DtypeMismatchError)
    is_invalid = is_bad_feed or _CHECK_ARGUMENTS.search(str(error))
    return make_error(InvalidArgument if is_invalid else Fail, error)
