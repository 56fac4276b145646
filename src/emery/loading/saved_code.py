"""The compiled part of a saved model, and the choice of the one that this CPU is to run."""

from typing import NamedTuple

from emery.base.target import Target, can_run, current_target, has_fast_int16, is_target_forced
from emery.executable.container import Container, ContainerWriter
from emery.executable.digests import build_digest
from emery.executable.encoding import NotPlainDataError
from emery.executable.model import Executable, Interface, SpecializationKey
from emery.formats.saved_models import SavedIndex
from emery.loading.operators import CustomOperators


class SavedCode(NamedTuple):
    """A saved model's executables for one target. Each is decoded only when it is needed."""

    container: Container
    target: Target
    interface: Interface
    sections: dict[SpecializationKey, memoryview]

    def executable(self, key: SpecializationKey) -> Executable | None:
        return self.container.section(self.sections[key]) if key in self.sections else None


def write_code(
    writer: ContainerWriter,
    target: Target,
    is_named: bool,
    interface: Interface,
    executables: dict[SpecializationKey, Executable],
) -> memoryview:
    """Write the executables for one target, except for those that are not plain data.

    `is_named` says that the user chose the target by name, and did not just take the host's.
    """
    sections = {}
    for key, executable in executables.items():
        try:
            sections[key] = writer.section(executable)
        except NotPlainDataError:
            continue
    return writer.section(
        [target, is_named, sorted(CustomOperators.overriding), interface, sections]
    )


def choose_code(saved: SavedIndex, precision: str) -> SavedCode | str:
    """Choose the best code that this CPU can run, or else say why there is none."""
    if saved.build != build_digest():
        return "was saved by another version of Emery"
    if not saved.compiled:
        return "holds no code for its backend"
    wanted, usable = current_target(), []
    for section in saved.compiled:
        target, is_named, overriding, interface, sections = saved.container.section(section)
        if not CustomOperators.overriding.issubset(overriding):
            return "was saved before a custom operator replaced a standard one"
        is_same = (target.name, target.features) == (wanted.name, wanted.features)
        # Code that merely suited the saving machine is not used where better can be compiled.
        is_accepted = is_named and (target.name == wanted.name or not is_target_forced())
        if can_run(target) and (is_same or is_accepted):
            usable.append(SavedCode(saved.container, target, interface, sections))
    if not usable:
        return f"holds no code for this CPU ({wanted.name}) on {wanted.system}"
    if precision == "int16":  # Code for any other target is in f32.
        usable = [code for code in usable if has_fast_int16(code.target)] or usable
    return max(usable, key=lambda c: (c.target.lanes, len(c.target.features), c.target == wanted))
