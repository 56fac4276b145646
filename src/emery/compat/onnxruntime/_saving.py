"""Write the file that `optimized_model_filepath` names, which onnxruntime's tools read back."""

import warnings

from emery.base.errors import Error
from emery.compat.onnxruntime import _errors
from emery.compat.onnxruntime._options import SessionOptions
from emery.formats.model_files import ModelFiles
from emery.formats.onnx_weights import embed_weights


def save_unoptimized(files: ModelFiles, options: SessionOptions) -> None:
    """Save a session's model in one file, with the options' initializers.

    Its nodes stay as they are, since Emery's optimized graphs are not ONNX.
    """
    path = options.optimized_model_filepath
    default_format = "ORT" if path.endswith(".ort") else "ONNX"
    if options._entries.get("session.save_model_format", default_format) == "ORT":
        warnings.warn(f"Emery writes no .ort file, so {path!r} is not saved", stacklevel=5)
        return
    try:
        contents = embed_weights(files, "saving it", options._initializers).SerializeToString()
        with open(path, "wb") as file:
            file.write(contents)
    except (Error, OSError) as error:
        raise _errors.make_error(_errors.Fail, f"cannot save {path!r}: {error}") from None
