"""Download a model that is named by an `hf://` address, and know the layout of the hub's cache."""

import posixpath
import re
from collections.abc import Callable
from pathlib import PurePath
from typing import NamedTuple
from urllib.parse import unquote

from emery.base.errors import BackendError, ModelError

HUB_SCHEME = "hf://"
ADDRESS_FORM = f"{HUB_SCHEME}OWNER/REPO[@REVISION]/FILE"

# huggingface_hub's grammar. The releases that transformers 4 accepts have no parser for it.
_ADDRESS = re.compile(
    r"""hf://
    (?:(?P<kind>model|dataset|space|kernel|bucket)s/)?+
    (?P<repository>[^/@]+/[^/@]+)
    (?:@(?P<revision>refs/pr/\d+|refs/convert/[\w.-]+|[^/]+))?+
    /(?P<file>.+)""",
    re.VERBOSE,
)
_COMMIT = re.compile("[0-9a-f]{40}")

# Downloads a file of a remote model. It is called with the file's name before that is opened.
Fetch = Callable[[str], object]


class Address(NamedTuple):
    kind: str
    repository: str
    revision: str | None
    file: str


def parse_address(text: str) -> Address:
    if not (match := _ADDRESS.fullmatch(text)):
        raise ModelError(f"{text!r} is not of the form {ADDRESS_FORM}")
    kind, repository, revision, file = match.groups()
    if kind == "bucket":
        raise ModelError(f"{text!r} is in a bucket; Emery downloads only from repositories")
    return Address(kind or "model", repository, revision and unquote(revision), file)


def download_model(text: str) -> tuple[str, Fetch]:
    """Download the model's main file. Return its path, and a `Fetch` for the other files."""
    address = parse_address(text)
    path = _download(address)
    # The others come from the same commit, even if the branch moves meanwhile.
    if snapshot := _snapshot_of(PurePath(path).parent):
        address = address._replace(revision=snapshot.name)
    folder = posixpath.dirname(address.file)
    return path, lambda name: _download(address._replace(file=posixpath.join(folder, name)))


def blob_folders(folder: str) -> list[str]:
    """Return the folders that the files in `folder` link to, if that is in the hub's cache.

    The cache has one for each repository, and a store of large files that all of them share.
    """
    if not (snapshot := _snapshot_of(PurePath(folder))):
        return []
    repository = snapshot.parents[1]
    return [str(repository / "blobs"), str(repository.parent / "blobs")]


def _snapshot_of(folder: PurePath) -> PurePath | None:
    """The folder CACHE/KIND--OWNER--REPO/snapshots/COMMIT that is or holds `folder`."""
    for path in (folder, *folder.parents):
        is_commit = path.parent.name == "snapshots" and _COMMIT.fullmatch(path.name)
        if is_commit and "--" in path.parent.parent.name:
            return path
    return None


def _download(address: Address) -> str:
    try:
        import huggingface_hub
    except ImportError:
        raise BackendError(
            f"{HUB_SCHEME} needs the extra `hub`: pip install huggingface_hub"
        ) from None
    kind, repository, revision, file = address
    try:
        return huggingface_hub.hf_hub_download(
            repository, posixpath.normpath(file), repo_type=kind, revision=revision
        )
    except Exception as error:  # The client raises its transport's errors as well as its own.
        raise ModelError(f"cannot download {file!r} of {repository!r}: {error}") from error
