"""A static linker from LLVM's object files to a `CodeImage`, for any target."""

import struct
from collections.abc import Iterable

from emery.base.errors import BackendError
from emery.base.target import CACHE_LINE
from emery.codegen import elf
from emery.codegen.relocations import ABIS
from emery.executable.code import CodeImage

_WORD = struct.Struct("<q")
_STUB_ALIGNMENT = 16

# What a symbol stands for: an offset in the image, or the name of an imported function.
Definition = int | str


def link(objects: Iterable[bytes], architecture: str) -> CodeImage:
    """Link objects that have no mutable data. Symbols that none of them defines are imported."""
    if architecture not in ABIS:
        raise BackendError(f"Emery cannot link code for {architecture}")
    linker = _Linker(architecture)
    files = list(map(elf.read_object, objects))
    placements = list(map(linker.place, files))
    for file, starts in zip(files, placements, strict=True):
        linker.relocate(file, starts)
    return linker.image()


class _Linker:
    """Lays out the sections in order, and then the words of the GOT and the stubs of the PLT."""

    def __init__(self, architecture: str) -> None:
        self._architecture, self._abi = architecture, ABIS[architecture]
        self._code = bytearray()
        self._symbols: dict[str, int] = {}
        self._imports: list[tuple[int, str]] = []
        self._relocations: list[int] = []
        self._got: dict[Definition, int] = {}
        self._stubs: dict[str, int] = {}

    def place(self, file: elf.ObjectFile) -> dict[int, int]:
        """Append an object's sections and define its symbols. Return where each section starts."""
        starts = {}
        for index, section in file.sections.items():
            # So a loop's place in the cache lines does not depend on the routines before it.
            alignment = max(section.alignment, CACHE_LINE if section.is_code else 1)
            starts[index] = self._append(section.contents, alignment)
        for symbol in file.symbols:
            if symbol.is_global and symbol.section != elf.UNDEFINED_SECTION:
                self._symbols[symbol.name] = starts[symbol.section] + symbol.offset
        return starts

    def relocate(self, file: elf.ObjectFile, starts: dict[int, int]) -> None:
        for index, section in file.sections.items():
            for offset, kind, symbol, addend in section.relocations:
                definition: Definition
                if symbol.section == elf.UNDEFINED_SECTION:
                    definition = self._symbols.get(symbol.name, symbol.name)
                else:
                    definition = starts[symbol.section] + symbol.offset
                self._patch(starts[index] + offset, kind, definition, addend)

    def image(self) -> CodeImage:
        fixups = tuple(self._imports), tuple(self._relocations)
        return CodeImage(self._architecture, bytes(self._code), self._symbols, *fixups)

    def _append(self, contents: bytes, alignment: int) -> int:
        self._code += bytes(-len(self._code) % alignment) + contents
        return len(self._code) - len(contents)

    def _patch(self, place: int, kind: int, definition: Definition, addend: int) -> None:
        if patch := self._abi.direct.get(kind):
            target = self._stub(definition) if isinstance(definition, str) else definition
            patch(self._code, place, target + addend)
        elif patch := self._abi.through_got.get(kind):
            patch(self._code, place, self._got_word(definition) + addend)
        elif kind != self._abi.absolute_word:
            raise BackendError(f"Emery cannot link {self._architecture}'s relocation type {kind}")
        elif isinstance(definition, str):
            _WORD.pack_into(self._code, place, addend)
            self._imports.append((place, definition))
        else:
            _WORD.pack_into(self._code, place, definition + addend)
            self._relocations.append(place)

    def _got_word(self, definition: Definition) -> int:
        if definition not in self._got:
            place = self._got[definition] = self._append(bytes(_WORD.size), _WORD.size)
            self._patch(place, self._abi.absolute_word, definition, 0)
        return self._got[definition]

    def _stub(self, name: str) -> int:
        if name not in self._stubs:
            start = self._stubs[name] = self._append(self._abi.stub, _STUB_ALIGNMENT)
            for offset, kind, addend in self._abi.stub_relocations:
                self._patch(start + offset, kind, name, addend)
        return self._stubs[name]
