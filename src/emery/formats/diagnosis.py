"""Tell from its first bytes what a file is, when it is not an ONNX model."""

_LOOKALIKES: tuple[tuple[tuple[bytes, ...], str], ...] = (
    (
        (b"version https://git-lfs",),
        "it is a Git LFS pointer; fetch the real file with `git lfs pull`",
    ),
    (
        (b"<!doctype", b"<html", b"<?xml", b"<head"),
        "it is an HTML or XML page; download the raw file, not the page about it",
    ),
    (
        (b"pk\x03\x04",),
        "it is a zip archive, such as a PyTorch checkpoint; export it with `torch.onnx.export`",
    ),
    (
        (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"),
        "it is a pickle, such as a PyTorch checkpoint; export it with `torch.onnx.export`",
    ),
    ((b"\x89hdf",), "it is an HDF5 file, such as a Keras model; export it to ONNX or TFLite"),
    ((b"\x1f\x8b",), "it is compressed with gzip; unpack it first"),
)


def is_tflite(contents: memoryview) -> bool:
    return contents[4:8] == b"TFL3"


def what_is_wrong(contents: memoryview) -> str:
    if not contents:
        return "it is empty"
    if is_tflite(contents):
        return "it is a TFLite model, which `emery.load` reads"
    head = bytes(contents[:256]).lstrip().lower()
    for prefixes, explanation in _LOOKALIKES:
        if head.startswith(prefixes):
            return explanation
    return "it is cut short, damaged, or in another format"
