"""Parse standard NNEF with Khronos's parser, which checks types and expands fragments.

It runs in a process of its own, since endless recursion or deep nesting makes it crash.
"""

import json
import os
import re
import subprocess
import sys
from collections.abc import Container
from typing import Any

import nnef

from emery.base.errors import BackendError, LimitError, ModelError
from emery.formats.nnef import khronos_process
from emery.formats.nnef.syntax import Assignment, Call, Document, Fragment, Name

_LEAST_SECONDS, _CHARACTERS_A_SECOND = 5, 100_000
_LEAST_BYTES, _BYTES_A_CHARACTER = 2 << 30, 500
_EXHAUSTED = re.compile(rb"bad_alloc|MemoryError|RecursionError")
_FRAGMENT = re.compile(r"\bfragment\s+(\w+)")
_GRAPH = re.compile(r"^[ \t]*graph\s", re.MULTILINE)
_PIECE = re.compile(r"""('[^'\0]*+'|"[^"\0]*+")|#.*|([^\t-\r -~])""")
_RENAMING = re.compile(r"(?<=[;{])(\s*+\w++\s*+=\s*+)([^\W\d]\w*+)\s*+(?=;)")


def parse_standard(graph: str, quant: str | None, kept_whole: Container[str]) -> Document:
    """Fragments are expanded, but for the standard ones that are `kept_whole`."""
    graph = _without_comments(graph, "graph.nnef")
    lowered = [name for name in nnef.StandardOperations if name not in kept_whole]
    seconds = _LEAST_SECONDS + len(graph) // _CHARACTERS_A_SECOND
    most_bytes = _LEAST_BYTES + len(graph) * _BYTES_A_CHARACTER
    request = {
        "graph": _without_renaming(graph),
        "quant": quant and _without_comments(quant, "graph.quant"),
        "lowered": lowered + _FRAGMENT.findall(graph),
        "seconds": seconds,
        "bytes": most_bytes,
        "path": list(map(os.fspath, sys.path)),
    }
    command = [sys.executable, "-I", khronos_process.__file__]
    # Each of NumPy's idle threads would take its share of the memory.
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    try:
        done = subprocess.run(
            command, input=json.dumps(request).encode(), capture_output=True, env=environment
        )
    except OSError as error:
        raise BackendError(f"cannot start NNEF's parser: {error}") from None
    if done.returncode < 0 or (done.returncode and _EXHAUSTED.search(done.stderr)):
        raise LimitError(
            f"NNEF's parser crashed, or took over {seconds} seconds or {most_bytes:,} bytes; "
            "graph.nnef may be nested too deep, or its fragments call each other without end"
        )
    if done.returncode:
        last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ModelError(f"NNEF's parser failed: {last_line!r:.200}")
    reply = json.loads(done.stdout)
    if "error" in reply:
        raise ModelError(f"the model is not valid NNEF: {reply['error']!r:.400}")
    assignments = [
        Assignment(
            _expression(targets[0] if len(targets) == 1 else targets),
            Call(name, (), {k: _expression(v) for k, v in given.items()}, element),
        )
        for name, given, targets, element in reply["operations"]
    ]
    main = Fragment(reply["inputs"], {}, reply["outputs"], assignments)
    floats: dict[str, dict[str, Any]] = {
        targets.text: {}
        for targets, call in assignments
        if (call.operator, call.element) == ("variable", "scalar")
    }
    return Document(main, {}, floats | reply["quantizations"])


def _without_comments(text: str, name: str) -> str:
    """The parser cannot tell of a character that is not ASCII, so this does."""

    def kept(piece: re.Match[str]) -> str:
        string, foreign = piece.groups("")
        if foreign:
            line = text.count("\n", 0, piece.start()) + 1
            raise ModelError(
                f"{name} has {foreign!r} in line {line}; "
                "standard NNEF is ASCII, but for its strings and comments"
            )
        return string

    return _PIECE.sub(kept, text)


def _without_renaming(text: str) -> str:
    """The parser loses an output that is only another tensor's new name."""
    start = found.start() if (found := _GRAPH.search(text)) else len(text)
    return text[:start] + _RENAMING.sub(r"\1copy(\2)", text[start:])


def _expression(item: Any) -> Any:
    if isinstance(item, dict):
        return Name(item["name"])
    return list(map(_expression, item)) if isinstance(item, list) else item
