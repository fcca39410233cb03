"""llama.cpp's slot files, written here straight from their layout. tests/llamacpp has the real server."""

import contextlib
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sessionstore import StoreError
from sessionstore.adapters.llamacpp import slotfile
from tests.support.foreign_files import patched

IDS = [7, 8, 9, 10, 11]
KEYS, VALUES = np.random.default_rng(0).integers(-999, 999, (2, 5, 6), np.int16)


def words(*numbers):
    return struct.pack(f"<{len(numbers)}i", *numbers)


def slot_file(version=2, *, order=range(5), extras=0, streams=1, transposed=False, mla=False):
    listed, order, slot = [-1, 1, 5, *IDS, 0] if version > 2 else IDS, list(order), min(1, streams - 1)
    data = words(0x67677371, version, len(listed), *listed, streams, *[0] * slot, len(order))
    data += b"".join(words(position, 1, *[position] * extras, slot) for position in order)
    data += (
        words(transposed, 1, *[0, 0] * (version > 3))
        + struct.pack("<iQ", 1, 12)
        + KEYS[np.mod(order, 5)].tobytes()
    )
    if not mla:
        values = VALUES[np.mod(order, 5)]
        data += (
            words(1, 2, 6) + values.T.tobytes()
            if transposed
            else struct.pack("<iQ", 1, 12) + values.tobytes()
        )
    return data + bytes(4 * (streams - slot - 1))


@pytest.mark.parametrize("version", [2, 3, 4])
@pytest.mark.parametrize(
    "kind",
    [{}, {"extras": 2}, {"extras": 3}, {"streams": 3}, {"transposed": True}, {"mla": True, "streams": 3}],
)
def test_cells_in_any_order_are_read_and_written_back_sorted(version, kind):
    found = slotfile.read(slot_file(version, order=[3, 0, 4, 1, 2], **kind))
    assert found.ids == IDS and found.state(2)["k.0"].tobytes() == KEYS[2:].tobytes()
    written = bytearray(found.layout.size(5))
    for name, rows in slotfile.lay_out(written, found.layout, IDS, min(1, found.layout.streams - 1)).items():
        rows[...] = found.state(0)[name]
    assert written == slot_file(version, **kind)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (patched(slot_file(), 4, 9), "version 9"),
        (slot_file(order=[4]), "recurrent or sliding-window"),
        (slot_file(order=[1, 2, 3, 4, 5]), "positions"),
        (slot_file() + words(1, 0), "second kind of state"),
        (slot_file() + b"SDFT" + words(1, 0), "draft model"),
        (patched(slot_file(3), 44, 1), "media"),
        (slot_file()[:-1], "ends early"),
        (patched(slot_file(), 8, 2**31 - 1), "ends early"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_cut_is_named(data, cause):
    with pytest.raises(slotfile.Uncuttable, match=cause):
        slotfile.read(data)


@given(st.integers(0, 250), st.integers(-(2**31), 2**31 - 1) | st.integers(-1, 9), st.booleans())
def test_a_changed_file_is_refused_or_read_whole(offset, value, transposed):
    with contextlib.suppress(StoreError):
        if found := slotfile.read(patched(slot_file(3, transposed=transposed), offset, value)):
            assert all(len(rows) == len(found.ids) for rows in found.state(0).values())
