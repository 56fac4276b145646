"""Download a model that is named by an `hf://` address, and know the layout of the hub's cache."""

import posixpath
import re
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path, PurePath
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from emery.base.errors import ModelError
from emery.base.extras import requiring_extra

HUB_SCHEME = "hf://"
ADDRESS_FORM = f"{HUB_SCHEME}OWNER/REPO[@REVISION]/FILE"

# huggingface_hub's grammar. The releases that transformers 4 accepts have no parser for it.
_ADDRESS = re.compile(
    r"""hf://
    (?:(?P<kind>model|dataset|space|kernel|bucket)s/)?+
    (?P<repository>[^/@]+/[^/@]+)
    (?:@(?P<revision>refs/pr/\d+|refs/convert/[\w.-]+|[^/]+))?+
    (?:/(?P<file>.*))?""",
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


def parse_address(text: str, needs_file: bool = True) -> Address:
    if not (match := _ADDRESS.fullmatch(text)) or (needs_file and not match["file"]):
        form = ADDRESS_FORM if needs_file else ADDRESS_FORM.replace("/FILE", "[/FILE]")
        raise ModelError(f"{text!r} is not of the form {form}")
    kind, repository, revision, file = match.groups()
    if kind == "bucket":
        raise ModelError(f"{text!r} is in a bucket; Emery downloads only from repositories")
    return Address(kind or "model", repository, revision and unquote(revision), file or "")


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


class Repository:
    """The files of a repository, downloaded on demand, all from the commit of the first."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._paths: dict[str, str | None] = {}

    def path(self, name: str) -> str | None:
        """Download a file and return its path, or None if the repository has no such file."""
        name = posixpath.normpath(name)
        if name not in self._paths:
            path = self._paths[name] = self._find(self._address._replace(file=name))
            if path and (snapshot := _snapshot_of(PurePath(path).parent)):
                self._address = self._address._replace(revision=snapshot.name)
        return self._paths[name]

    def names(self, folder: str) -> list[str]:
        """The files in and below a folder. Without the hub, they are those in its cache."""
        hub, (kind, repository, revision, _) = _client(), self._address
        try:
            names = hub.list_repo_files(repository, repo_type=kind, revision=revision)
        except Exception as error:
            try:
                snapshot = hub.snapshot_download(
                    repository, repo_type=kind, revision=revision, local_files_only=True
                )
            except Exception:
                raise ModelError(f"cannot list the files of {repository!r}: {error}") from error
            names = [path.relative_to(snapshot).as_posix() for path in Path(snapshot).rglob("*")]
        prefix = f"{folder}/" if folder else ""
        return sorted(name.removeprefix(prefix) for name in names if name.startswith(prefix))

    def source(self, name: str) -> str:
        """What `emery.load` takes for a file."""
        kind, repository, revision, _ = self._address
        suffix = f"@{quote(revision, safe='')}" if revision else ""
        return f"{HUB_SCHEME}{kind}s/{repository}{suffix}/{name}"

    def _find(self, address: Address) -> str | None:
        hub, (kind, repository, revision, name) = _client(), address
        if revision and _COMMIT.fullmatch(revision):
            # The cache also records the files that a commit lacks, which saves a request for each.
            known = hub.try_to_load_from_cache(repository, name, revision=revision, repo_type=kind)
            if known is not None:
                return known if isinstance(known, str) else None
        try:
            return _download(address)
        except ModelError as error:
            if isinstance(error.__cause__, hub.errors.LocalEntryNotFoundError):
                # A mirror's 404 lacks the header by which the client knows a missing file.
                response = getattr(error.__cause__.__cause__, "response", None)
                if getattr(response, "status_code", None) == HTTPStatus.NOT_FOUND:
                    return None
                # The hub was not reached. A user who has turned it off means the cache to be all.
                known = hub.try_to_load_from_cache(
                    repository, name, revision=revision, repo_type=kind
                )
                if known is not None or hub.constants.HF_HUB_OFFLINE:
                    return None
            elif isinstance(error.__cause__, hub.errors.EntryNotFoundError):
                return None
            raise


def _client() -> Any:
    with requiring_extra("hub", HUB_SCHEME):
        import huggingface_hub
        import huggingface_hub.errors
    return huggingface_hub


def _download(address: Address) -> str:
    hub, (kind, repository, revision, file) = _client(), address
    try:
        return hub.hf_hub_download(
            repository, posixpath.normpath(file), repo_type=kind, revision=revision
        )
    except Exception as error:  # The client raises its transport's errors as well as its own.
        raise ModelError(f"cannot download {file!r} of {repository!r}: {error}") from error
