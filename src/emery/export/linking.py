"""Link an export's object file into a shared library or a WebAssembly module."""

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from emery.base import host
from emery.base.errors import BackendError
from emery.base.extras import missing_extra
from emery.base.host.queries import MACOS, WINDOWS
from emery.base.target import WEB, Target, is_host_platform
from emery.native.system.wasm import MAX_MEMORY_BYTES, STACK_BYTES


class Linking(NamedTuple):
    """The names of a link's files, and its command, which is to be run in their folder."""

    object_file: str
    results: list[str]
    command: list[str]


def plan_link(name: str, target: Target) -> Linking:
    """Choose the linker and the files."""
    architecture, object_file = target.architecture, f"{name}.o"
    if target.system == WEB:
        results, flags = [f"{name}.wasm"], _wasm_flags()
        if not (linker := _zig("wasm32-wasi")):
            raise missing_extra("export", "linking for wasm32")
    elif target.system == WINDOWS:
        object_file, results = f"{name}.obj", [f"{name}.dll", f"{name}.lib"]
        linker = _c_compiler(target, "gcc", "x86_64-w64-mingw32-gcc", "x86_64-windows-gnu")
        flags = ["-shared", "-s", f"-Wl,--out-implib,{name}.lib"]
    elif target.system == MACOS:
        results = [f"lib{name}.dylib"]
        linker = _c_compiler(target, "cc", "arm64-apple-darwin-cc", "aarch64-macos.11.0")
        flags = ["-dynamiclib", f"-Wl,-install_name,@rpath/{results[0]}"]
    else:
        results, triple = [f"lib{name}.so"], f"{architecture}-linux-gnu"
        linker = _c_compiler(target, "cc", f"{triple}-gcc", triple)
        flags = ["-shared", f"-Wl,-soname,{results[0]}", "-lm", "-pthread"]
    return Linking(object_file, results, [*linker, object_file, "-o", results[0], *flags])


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


def _c_compiler(target: Target, native: str, cross: str, zig_target: str) -> list[str]:
    """`CC`, or else the system's usual compiler for the target, or else Zig's if it is there."""
    text = os.environ.get("CC", "")
    try:  # A backslash is no escape on Windows.
        chosen = shlex.split(text.replace("\\", "\\\\") if host.SYSTEM == WINDOWS else text)
    except ValueError as error:
        raise BackendError(f"CC is not a command: {error}") from None
    usual = native if is_host_platform(target) else cross
    return chosen or ([] if shutil.which(usual) else _zig(zig_target)) or [usual]


def _zig(zig_target: str) -> list[str]:
    """Zig's C compiler, which holds a linker and each system's C library; or nothing."""
    if not importlib.util.find_spec("ziglang"):
        return []
    return [sys.executable, "-m", "ziglang", "cc", "-target", zig_target, "-O2"]


def _wasm_flags() -> list[str]:
    """Only math functions come from WASI's C library, so the module imports nothing of WASI."""
    linker_flags = [
        *("--import-memory", "--shared-memory", f"--max-memory={MAX_MEMORY_BYTES}"),
        *("-z", f"stack-size={STACK_BYTES}", "--export-table", "--export=__stack_pointer"),
        "--export-dynamic",
    ]
    flags = ["-mcpu=generic+atomics+bulk_memory", "-mexec-model=reactor", "-s"]
    return [*flags, f"-Wl,{','.join(linker_flags)}"]
