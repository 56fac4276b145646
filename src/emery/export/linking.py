"""Link an object file into a shared library, with the system's linker."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

from emery.base import host
from emery.base.errors import BackendError
from emery.base.target import Target


def link_command(name: str, target: Target) -> list[str]:
    """The command that links the shared library, to be run in the object file's folder."""
    architecture = target.architecture
    default = "cc" if host.architecture() == architecture else f"{architecture}-linux-gnu-gcc"
    try:
        linker = shlex.split(os.environ.get("CC", "")) or [default]
    except ValueError as error:
        raise BackendError(f"CC is not a command: {error}") from None
    library = f"lib{name}.so"
    return [
        *linker,
        "-shared",
        f"{name}.o",
        "-o",
        library,
        f"-Wl,-soname,{library}",
        "-lm",
        "-pthread",
    ]


def link(command: list[str], folder: Path) -> bool:
    """Run a link command in `folder`. Return False if its linker is not installed."""
    if not (linker := shutil.which(command[0])):
        return False
    process = subprocess.run(
        [os.path.abspath(linker), *command[1:]],
        cwd=folder,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
    )
    if process.returncode:
        raise BackendError(f"`{shlex.join(command)}` failed:\n{process.stderr.strip()}")
    return True
