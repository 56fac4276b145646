"""Open a model: detect its format and pass it to that format's front end."""

from collections.abc import Collection

from emery.base.errors import unknown_name_error
from emery.base.extras import requiring_extra
from emery.base.locks import import_lock
from emery.formats.detection import Format, detect_format
from emery.formats.folders import MAIN_FILES, Folder
from emery.formats.locating import ModelSource, check_unedited, locate_model, no_main_file_error
from emery.formats.model_files import ModelFiles
from emery.formats.onnx import read_onnx
from emery.formats.source import Source


def open_source(
    source: ModelSource, signature: str | None = None, fed: Collection[str] = ()
) -> Source:
    """Locate and parse a model of any format. The other arguments are as for `parse_files`."""
    return parse_files(check_unedited(locate_model(source)), signature, fed)


def parse_files(files: ModelFiles, signature: str | None, fed: Collection[str]) -> Source:
    """Parse a model of any format, which is detected from its contents.

    `fed` names the tensors that the caller will feed. A GraphDef makes them its inputs.
    """
    file_format, contents, folder = _find_main_file(files)
    # A front end is imported only for a model of its format.
    if file_format == "TFLite":
        with requiring_extra("tflite"):
            from emery.formats.tflite import TfliteSource
        return TfliteSource(contents, files.mapped, signature)
    if file_format == "SavedModel":
        with requiring_extra("tensorflow"):
            from emery.formats.tensorflow import read_saved_model
        return read_saved_model(contents, folder, files.mapped, signature)
    if signature is not None:
        raise unknown_name_error("signature", signature, ())
    if file_format == "TensorFlow":
        with requiring_extra("tensorflow"):
            from emery.formats.tensorflow import read_frozen_graph
        return read_frozen_graph(contents, files.mapped, fed)
    if file_format == "NNEF":
        with requiring_extra("nnef"):
            from emery.formats.nnef import NnefSource
        return NnefSource(contents, folder, files.mapped)
    return read_onnx(files)


def _find_main_file(files: ModelFiles) -> tuple[Format, memoryview, Folder]:
    """Return the model's format, its main file's contents, and the folder of its other files."""
    contents = memoryview(b"") if files.contents is None else files.contents
    file_format = MAIN_FILES[files.name] if files.name else detect_format(contents)
    if file_format != "tar":
        return file_format, contents, files
    with import_lock:
        from emery.formats.tar import TarFolder
    archive = TarFolder(contents, MAIN_FILES)
    for name, file_format in MAIN_FILES.items():
        if archive.has(name):
            return file_format, archive.read(name), archive
    raise no_main_file_error(files.label)
