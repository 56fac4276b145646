"""The relocations in LLVM's position-independent code for the small code model.

They are defined by the System V ABI's AMD64 supplement, and by ELF for the Arm 64-bit Architecture.
"""

import struct
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from emery.base.errors import LimitError

# It is given the image, the offset to patch (P in the ABIs), and the offset referred to (S + A).
Patch = Callable[[bytearray, int, int], None]

_INSTRUCTION = struct.Struct("<I")
_ARM_PAGE_BYTES = 4096


class Abi(NamedTuple):
    """How an architecture's code is linked. The keys are the numbers of relocation types."""

    absolute_word: int  # The type for a 64-bit address, which only the loader can complete.
    direct: Mapping[int, Patch]  # These refer to a symbol,
    through_got: Mapping[int, Patch]  # and these to a word that holds its address.
    stub: bytes  # A jump through such a word, by which an imported function is called.
    stub_relocations: tuple[tuple[int, int, int], ...]  # Offset, type and addend.


def _signed_field(value: int, bits: int) -> int:
    if not -(1 << bits - 1) <= value < 1 << bits - 1:
        raise LimitError("the model's machine code is too large to link")
    return value & (1 << bits) - 1


def _set_bits(image: bytearray, place: int, bits: int) -> None:
    """Fill in a field of an instruction, which LLVM left zero."""
    _INSTRUCTION.pack_into(image, place, _INSTRUCTION.unpack_from(image, place)[0] | bits)


def _relative_32(image: bytearray, place: int, target: int) -> None:
    _INSTRUCTION.pack_into(image, place, _signed_field(target - place, 32))


def _arm_branch(image: bytearray, place: int, target: int) -> None:
    _set_bits(image, place, _signed_field(target - place >> 2, 26))


def _arm_page(image: bytearray, place: int, target: int) -> None:
    """Patch an ADRP with the distance from its own page to the target's."""
    page = target - target % _ARM_PAGE_BYTES
    distance = page // _ARM_PAGE_BYTES - place // _ARM_PAGE_BYTES
    # Cortex-A53 erratum 843419 affects an ADRP in a page's last two words. An ADR is the same
    # instruction without the top bit, and counts bytes.
    if place % _ARM_PAGE_BYTES >= _ARM_PAGE_BYTES - 8 and abs(page - place) < 2**20:
        image[place + 3] &= 0x7F
        distance = page - place
    field = _signed_field(distance, 21)
    _set_bits(image, place, (field & 3) << 29 | field >> 2 << 5)


def _arm_page_offset(size: int, image: bytearray, place: int, target: int) -> None:
    """Patch an ADD, a load or a store with an offset in a page, in units of its operand's size."""
    assert target % size == 0
    _set_bits(image, place, target % _ARM_PAGE_BYTES // size << 10)


ABIS = {
    "x86_64": Abi(
        absolute_word=1,  # R_X86_64_64
        direct={2: _relative_32, 4: _relative_32},  # PC32, PLT32
        through_got=dict.fromkeys((9, 41, 42), _relative_32),  # GOTPCREL, GOTPCRELX, REX_GOTPCRELX
        stub=bytes.fromhex("ff25 00000000"),  # jmp [rip + word]
        stub_relocations=((2, 9, -4),),
    ),
    "aarch64": Abi(
        absolute_word=257,  # R_AARCH64_ABS64
        direct={
            261: _relative_32,  # PREL32
            275: _arm_page,  # ADR_PREL_PG_HI21
            277: partial(_arm_page_offset, 1),  # ADD_ABS_LO12_NC
            278: partial(_arm_page_offset, 1),  # LDST8_ABS_LO12_NC
            282: _arm_branch,  # JUMP26
            283: _arm_branch,  # CALL26
            284: partial(_arm_page_offset, 2),  # LDST16_ABS_LO12_NC
            285: partial(_arm_page_offset, 4),  # LDST32_ABS_LO12_NC
            286: partial(_arm_page_offset, 8),  # LDST64_ABS_LO12_NC
            299: partial(_arm_page_offset, 16),  # LDST128_ABS_LO12_NC
        },
        # ADR_GOT_PAGE and LD64_GOT_LO12_NC. LLVM gives neither an addend.
        through_got={311: _arm_page, 312: partial(_arm_page_offset, 8)},
        # adrp x16, word; ldr x17, [x16, word]; br x17
        stub=struct.pack("<3I", 0x90000010, 0xF9400211, 0xD61F0220),
        stub_relocations=((0, 311, 0), (4, 312, 0)),
    ),
}
