"""onnxruntime's exceptions, and which of them stands for each of Emery's."""

from emery.base import errors


class Fail(errors.Error):
    pass


class InvalidArgument(errors.Error):
    pass


class NoSuchFile(errors.Error):
    pass


class NoModel(errors.Error):
    pass


class EngineError(errors.Error):
    pass


class RuntimeException(errors.Error):
    pass


class InvalidProtobuf(errors.Error):
    pass


class ModelLoaded(errors.Error):
    pass


class NotImplemented(errors.Error):
    pass


class InvalidGraph(errors.Error):
    pass


class EPFail(errors.Error):
    pass


class NotFound(errors.Error):
    pass


_CODES: dict[type[errors.Error], str] = {
    Fail: "1 : FAIL",
    InvalidArgument: "2 : INVALID_ARGUMENT",
    NoSuchFile: "3 : NO_SUCHFILE",
    InvalidProtobuf: "7 : INVALID_PROTOBUF",
    NotImplemented: "9 : NOT_IMPLEMENTED",
    InvalidGraph: "10 : INVALID_GRAPH",
}
_BAD_FEEDS = (
    errors.VariableNotFoundError,
    errors.DtypeMismatchError,
    errors.DimensionMismatchError,
    errors.ExecutionError,
)


def status(kind: type[errors.Error], cause: object) -> errors.Error:
    return kind(f"[ONNXRuntimeError] : {_CODES[kind]} : {cause}")


def when_loading(error: errors.Error) -> errors.Error:
    is_invalid = isinstance(error, errors.UnsupportedOperatorError | errors.DtypeMismatchError)
    return status(InvalidGraph if is_invalid else Fail, error)


def when_running(error: errors.Error) -> errors.Error:
    return status(InvalidArgument if isinstance(error, _BAD_FEEDS) else Fail, error)
