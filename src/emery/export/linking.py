"""Make a shared library of an object file, with the system's linker."""

import os
import platform
import shlex
import shutil
import subprocess
from pathlib import Path

from emery.base.errors import BackendError
from emery.codegen.target import Target


def link_command(name: str, target: Target) -> list[str]:
    """To be run in the folder of the object file."""
    architecture = target.architecture
    usual = "cc" if platform.machine() == architecture else f"{architecture}-linux-gnu-gcc"
    try:
        linker = shlex.split(os.environ.get("CC", "")) or [usual]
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
    """False if there is no such linker."""
    if not (linker := shutil.which(command[0])):
        return False
    done = subprocess.run(
        [os.path.abspath(linker), *command[1:]],
        cwd=folder,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
    )
    if done.returncode:
        raise BackendError(f"`{shlex.join(command)}` failed:\n{done.stderr.strip()}")
    return True
