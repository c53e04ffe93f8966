"""Reads what ptxas has noted of a kernel in its machine code, which is a 64-bit ELF file.

NVIDIA's `cuobjdump -res-usage` prints the same, but not every build of Triton has that program.
"""

import struct

REGISTERS, STACK_BYTES = 0x2F, 0x12
"""The codes of `EIATTR_REGCOUNT` and `EIATTR_MIN_STACK_SIZE`, which both count for one thread."""

_HAS_DATA = 4  # the format of an attribute whose 16-bit value is the size of the data that follows


def _section(elf: bytes, name: bytes) -> bytes:
    (table,) = struct.unpack_from("<Q", elf, 0x28)
    size, count, of_names = struct.unpack_from("<3H", elf, 0x3A)
    headers = [struct.unpack_from("<I20x2Q", elf, table + k * size) for k in range(count)]
    names = headers[of_names][1]
    own = (header for header in headers if elf.startswith(name + b"\0", names + header[0]))
    _, start, length = next(own)
    return elf[start : start + length]


def largest(cubin: bytes, attribute: int) -> int:
    """Return the largest value that an attribute has for any function."""
    notes, position, values = _section(cubin, b".nv.info"), 0, [0]
    while position < len(notes):
        form, code, size = struct.unpack_from("<BBH", notes, position)
        if code == attribute:  # the function's symbol, and then the value
            values += struct.unpack_from("<4xI", notes, position + 4)
        position += 4 + (size if form == _HAS_DATA else 0)
    return max(values)
