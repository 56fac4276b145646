"""Read the relocatable ELF objects that LLVM writes: 64-bit, little-endian, with addends."""

import struct
from typing import NamedTuple

_SECTION_TABLE = struct.Struct("<40xQ12xH")  # e_shoff and e_shnum, in the file's header.
_SECTION = struct.Struct("<IIQQQQIIQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
_RELOCATION = struct.Struct("<QIIq")

_SHT_PROGBITS, _SHT_SYMTAB, _SHT_RELA = 1, 2, 4
_SHF_ALLOC, _SHF_EXECINSTR = 2, 4
_STB_LOCAL = 0
UNDEFINED_SECTION = 0


class Symbol(NamedTuple):
    name: str
    is_global: bool
    section: int
    offset: int


class Relocation(NamedTuple):
    offset: int
    kind: int
    symbol: Symbol
    addend: int


class Section(NamedTuple):
    contents: bytes
    alignment: int
    is_code: bool
    relocations: list[Relocation]


class ObjectFile(NamedTuple):
    """An object's symbols, and by their indices the sections that are needed at run time."""

    sections: dict[int, Section]
    symbols: list[Symbol]


class _SectionHeader(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


def read_object(data: bytes) -> ObjectFile:
    def contents(header: _SectionHeader) -> bytes:
        return data[header.offset : header.offset + header.size]

    start, count = _SECTION_TABLE.unpack_from(data)
    table = data[start : start + count * _SECTION.size]
    headers = list(map(_SectionHeader._make, _SECTION.iter_unpack(table)))
    symbol_table = next(header for header in headers if header.kind == _SHT_SYMTAB)
    names = contents(headers[symbol_table.link])
    symbols = [
        Symbol(names[name : names.index(0, name)].decode(), info >> 4 != _STB_LOCAL, section, value)
        for name, info, _, section, value, _ in _SYMBOL.iter_unpack(contents(symbol_table))
    ]
    sections = {
        index: Section(
            contents(header), header.alignment or 1, header.flags & _SHF_EXECINSTR > 0, []
        )
        for index, header in enumerate(headers)
        if header.kind == _SHT_PROGBITS and header.flags & _SHF_ALLOC
    }
    for header in headers:
        if header.kind == _SHT_RELA and header.info in sections:
            sections[header.info].relocations.extend(
                Relocation(offset, kind, symbols[symbol], addend)
                for offset, kind, symbol, addend in _RELOCATION.iter_unpack(contents(header))
            )
    return ObjectFile(sections, symbols)
