"""Download a model that is named as `hf://OWNER/REPO/FILE` from the Hugging Face hub."""

import posixpath
from collections.abc import Callable

from emery.base.errors import BackendError, ModelError
from emery.formats.folders import Fetch

HUB_SCHEME = "hf://"


def download_model(address: str) -> tuple[str, Fetch]:
    """Download the model's main file. Return its path, and a `Fetch` for the other files."""
    parts = address.removeprefix(HUB_SCHEME).split("/", 2)
    if len(parts) < 3 or not all(parts):
        raise ModelError(f"{address!r} is not of the form {HUB_SCHEME}OWNER/REPO/FILE")
    download, file = _downloader(f"{parts[0]}/{parts[1]}"), parts[2]
    return download(file), lambda location: download(
        posixpath.join(posixpath.dirname(file), location)
    )


def _downloader(repository: str) -> Callable[[str], str]:
    try:
        import huggingface_hub
    except ImportError:
        raise BackendError(
            f"{HUB_SCHEME} needs the extra `hub`: pip install huggingface_hub"
        ) from None

    def download(file: str) -> str:
        try:
            return huggingface_hub.hf_hub_download(repository, posixpath.normpath(file))
        except Exception as error:  # The client raises its transport's errors as well as its own.
            raise ModelError(f"cannot download {file!r} of {repository!r}: {error}") from error

    return download
