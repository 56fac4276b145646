"""Index the modules that define and lower each operator: `python scripts/index_operators.py`."""

import importlib
import pkgutil
import sys
import textwrap
import traceback
from collections import defaultdict
from pathlib import Path
from unittest import mock

INDEX = Path(__file__).parent.parent / "src" / "emery" / "ops" / "families.py"
LOWERING_INDEX = INDEX.parent.parent / "backends" / "cpu" / "lowering" / "families.py"

_HEADER = '''\
"""The names of each family's operators, so that looking one up imports no other family.

scripts/index_operators.py writes this file, and a test checks that it is current.
"""

FAMILIES = {
'''


def names_by_family() -> dict[str, set[str]]:
    """Import every module of `emery.ops` afresh, and note which one registers each operator."""
    from emery.ops.registry import OperatorRegistry

    families = defaultdict(set)

    def register(registry: OperatorRegistry, name: str, op: object) -> None:
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        importing = next(frame for frame in frames if frame.f_code.co_name == "<module>")
        families[importing.f_globals["__name__"].removeprefix("emery.ops.")].add(name)
        registry.loaded[name] = op

    with mock.patch.object(OperatorRegistry, "__setitem__", register):
        for module in pkgutil.walk_packages([INDEX.parent], "emery.ops."):
            if module.name in sys.modules and module.name != "emery.ops.registry":
                importlib.reload(sys.modules[module.name])
            importlib.import_module(module.name)
    return families


def lowered_by_family() -> dict[str, set[str]]:
    """Import every lowering, and note which module has each operator's."""
    from emery.backends.cpu.lowering.registry import LOWERINGS

    for module in pkgutil.iter_modules([LOWERING_INDEX.parent], "emery.backends.cpu.lowering."):
        importlib.import_module(module.name)
    families = defaultdict(set)
    for name, lowerings in LOWERINGS.items():
        (module,) = {lowering.lower.__module__ for lowering in lowerings}
        families[module.rpartition(".")[2]].add(name)
    return families


def index(families: dict[str, set[str]]) -> str:
    """Return the text of an index."""
    entries = []
    for family, names in sorted(families.items()):
        text = " ".join(sorted(names))
        if len(entry := f'    "{family}": "{text}",\n') > 101:
            lines = textwrap.indent(textwrap.fill(text, 92), " " * 8)
            entry = f'    "{family}": """\n{lines}\n    """,\n'
        entries.append(entry)
    return f"{_HEADER}{''.join(entries)}}}\n"


if __name__ == "__main__":
    INDEX.write_text(index(names_by_family()))
    LOWERING_INDEX.write_text(index(lowered_by_family()))
