"""The ways in which a user can give a model: a path, bytes, a hub address or a Python object."""

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from emery.base.errors import ModelError, list_names
from emery.base.extras import requiring_extra
from emery.base.locks import import_lock
from emery.executable.container import is_container
from emery.formats.files import MappedFiles
from emery.formats.folders import MAIN_FILES, OPEN_LANGUAGE_MODEL, DiskFolder, SavedFolder
from emery.formats.hub import ADDRESS_FORM, HUB_SCHEME, Fetch, download_model
from emery.formats.in_memory import InMemoryOnnx, locate_in_memory
from emery.formats.model_files import ModelFiles
from emery.formats.saved_models import SUFFIX, read_saved_index

if TYPE_CHECKING:
    from onnx import ModelProto
    from torch.export import ExportedProgram
    from torch.onnx import ONNXProgram

_Bytes: TypeAlias = bytes | bytearray | memoryview
_Object: TypeAlias = "ModelProto | ExportedProgram | ONNXProgram | InMemoryOnnx"
ModelSource: TypeAlias = "str | os.PathLike[str] | _Bytes | _Object"

_DATA_LABEL = "the data"


def locate_model(source: ModelSource) -> ModelFiles:
    """Map or copy a model's main file. Changes that the caller makes later do not affect it.

    The exception is the weights of a PyTorch program: they are borrowed, and a change is an error.
    """
    mapped = MappedFiles()
    if isinstance(source, str) and source.startswith(HUB_SCHEME):
        path, fetch = download_model(source)
        return _locate_path(path, mapped, fetch, lambda: source)
    if isinstance(source, str | os.PathLike):
        path = os.fsdecode(source)
        pickled = partial(mapped.path_or_contents, os.path.abspath(path))
        return _locate_path(path, mapped, None, pickled)
    if isinstance(source, bytes | bytearray | memoryview):
        contents, folder = bytes(source), DiskFolder(None, mapped)
        return _unwrap(_DATA_LABEL, memoryview(contents), folder, mapped, lambda: contents)
    if isinstance(source, InMemoryOnnx):
        return locate_in_memory(source)
    if _is_pytorch_program(source):
        with requiring_extra("torch"):
            from emery.formats.pytorch import read_program
        return locate_in_memory(read_program(source))
    return _locate_message(source)


def check_unedited(files: ModelFiles) -> ModelFiles:
    """Return a model's files, after checking that they describe it in full."""
    if files.saved and files.saved.source.edits:
        raise ModelError(f"{files.label} was saved from a ModelData, so only `emery.load` reads it")
    return files


def is_trusted(source: object) -> bool:
    """Whether a source may supply machine code: only a local path with a saved model's suffix."""
    if not isinstance(source, str | os.PathLike):
        return False
    return (path := os.fsdecode(source)).endswith(SUFFIX) and not path.startswith(HUB_SCHEME)


def _locate_path(
    path: str, mapped: MappedFiles, fetch: Fetch | None, pickled: Callable[[], Any]
) -> ModelFiles:
    if not os.path.isdir(path):
        contents = mapped.read(path)
        return _unwrap(repr(path), contents, DiskFolder(path, mapped, fetch), mapped, pickled)
    for name in MAIN_FILES:
        if os.path.isfile(main := os.path.join(path, name)):
            folder = DiskFolder(main, mapped)
            return ModelFiles(repr(path), mapped.read(main), folder, mapped, pickled, name=name)
    raise no_main_file_error(repr(path))


def no_main_file_error(label: str) -> ModelError:
    return ModelError(
        f"{label} holds none of {list_names(MAIN_FILES)}; name the model's own file, or "
        f"{OPEN_LANGUAGE_MODEL}"
    )


def _unwrap(
    label: str,
    contents: memoryview,
    folder: DiskFolder,
    mapped: MappedFiles,
    pickled: Callable[[], Any],
) -> ModelFiles:
    """The files of a model or, if it is a saved one, those of its source."""
    if not is_container(contents):
        return ModelFiles(label, contents, folder, mapped, pickled)
    saved = read_saved_index(contents, label)
    main, name, answers, _ = saved.source
    return ModelFiles(label, main, SavedFolder(answers), mapped, pickled, name=name, saved=saved)


def _is_pytorch_program(source: object) -> bool:
    """No object is PyTorch's before that is imported, which takes seconds."""
    if (torch := sys.modules.get("torch")) is None:
        return False
    if isinstance(source, torch.nn.Module):
        raise ModelError(
            "a PyTorch module must be exported first: load "
            "`torch.export.export(module.eval(), example_inputs)`, "
            'or call `torch.compile(module, backend="emery")` instead'
        )
    return isinstance(source, torch.export.ExportedProgram | torch.onnx.ONNXProgram)


def _locate_message(source: Any) -> ModelFiles:
    # Imported late, since a compiled model starts sooner without protobuf.
    with import_lock:
        from google.protobuf.message import EncodeError

        from emery.formats.onnx.schema import onnx
    if not isinstance(source, onnx.ModelProto):
        raise ModelError(
            f"a model is a path, bytes, an onnx.ModelProto, an exported PyTorch program "
            f"or {ADDRESS_FORM}, not {type(source).__name__}"
        )
    if not source.graph.output:
        raise ModelError(f"{_DATA_LABEL} is not an ONNX model: its graph has no outputs")
    try:
        return locate_model(source.SerializeToString(deterministic=True))
    except (EncodeError, ValueError):  # It has over 2 GB.
        message, mapped = onnx.ModelProto(), MappedFiles()
        message.CopyFrom(source)
        folder = DiskFolder(None, mapped)
        return ModelFiles(_DATA_LABEL, None, folder, mapped, lambda: message, message=message)
