"""An ONNX model whose weights are in memory that its maker owns, and that are read in place."""

import io
from collections.abc import Mapping
from typing import NamedTuple

from emery.executable.container import ContainerWriter
from emery.formats.files import MappedFiles
from emery.formats.folders import Answer, Question, SavedFolder
from emery.formats.model_files import ModelFiles
from emery.formats.saved_models import SavedSource, saved_index


class InMemoryOnnx(NamedTuple):
    """A serialized `ModelProto`, and the bytes of its external data by location."""

    label: str
    contents: bytes
    external_data: Mapping[str, memoryview]


def locate_in_memory(model: InMemoryOnnx) -> ModelFiles:
    """The model's files. They are pickled as a saved model that holds no code."""
    contents = memoryview(model.contents)
    answers: dict[Question, Answer] = {
        ("read_external_data", location): data for location, data in model.external_data.items()
    }

    def pickled() -> bytes:
        source = SavedSource(contents, None, answers, [])
        ContainerWriter(file := io.BytesIO()).finish(saved_index(source, {"inputs": {}}, "", []))
        files.check_unchanged()
        return file.getvalue()

    files = ModelFiles(
        model.label, contents, SavedFolder(answers), MappedFiles(), pickled, is_borrowed=True
    )
    for location in model.external_data:  # Takes the digests by which a later change is noticed.
        files.read_external_data(location)
    return files
