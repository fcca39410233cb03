"""llama.cpp's slot files, written here straight from their layout. tests/llamacpp has the real server."""

import contextlib
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sessionstore import StoreError
from sessionstore.adapters.llamacpp import slotfile, token_list
from sessionstore.adapters.llamacpp.blocks import Unreadable
from tests.support.foreign_files import patched

IDS = [7, 8, 9, 10, 11]
KEYS, VALUES = np.random.default_rng(0).integers(-999, 999, (2, 5, 6), np.int16)


def words(*numbers):
    return struct.pack(f"<{len(numbers)}i", *numbers)


def slot_file(version=2, *, order=range(5), extras=0, streams=1, transposed=False, mla=False):
    listed, order, slot = [-1, 1, 5, *IDS, 0] if version == 4 else IDS, list(order), min(1, streams - 1)
    data = words(0x67677371, version, len(listed), *listed, streams, *[0] * slot, len(order))
    data += b"".join(words(position, 1, *[position] * extras, slot) for position in order)
    data += (
        words(transposed, 1, *[0, 0] * (version == 4))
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


@pytest.mark.parametrize("version", [2, 4])
@pytest.mark.parametrize(
    "kind",
    [{}, {"extras": 2}, {"extras": 3}, {"streams": 3}, {"transposed": True}, {"mla": True, "streams": 3}],
)
def test_cells_in_any_order_are_read_and_written_back_sorted(version, kind):
    found = slotfile.read(slot_file(version, order=[3, 0, 4, 1, 2], **kind))
    assert found.token_list.tokens == IDS and found.state(2)["k.0"].tobytes() == KEYS[2:].tobytes()
    assert written_back(found, min(1, found.layout.block.streams - 1)) == slot_file(version, **kind)


def written_back(found, slot=0):
    written = bytearray()

    def allocate(size):
        written.extend(bytes(size))
        return written

    planes = slotfile.lay_out(allocate, found.layout, found.token_list, slot, checkpoint=found.checkpoint)
    for name, rows in planes.items():
        rows[...] = found.state(0)[name]
    return written


def blobs(*parts):
    return b"".join(struct.pack("<Q", len(part)) + part for part in parts)


RECURRENT = words(1, 4, 0) + b"SCKP\1\0\0\0 and SDFT\1\0\0\0 may be among a state's numbers"
OWN_CHECKPOINTS = b"SCKP" + words(1, 1) + struct.pack("<qii", 3, 2, 2) + blobs(b"state", b"", b"")
HEADER_BYTES = 4 * (3 + 9)


def draft(**kind):
    return (
        b"SDFT"
        + words(1)
        + blobs(struct.pack("<Ii", 0xAF143CD8, 0) + slot_file(4, **kind)[HEADER_BYTES:], b"")
    )


@pytest.mark.parametrize("rows", [slot_file(4), slot_file(4)[:HEADER_BYTES]], ids=len)
@pytest.mark.parametrize("own", [b"", OWN_CHECKPOINTS], ids=len)
@pytest.mark.parametrize("drafts", [b"", draft()], ids=len)
def test_what_follows_the_rows_is_a_checkpoint_and_the_servers_own_are_left_out(rows, own, drafts):
    found = slotfile.read(rows + RECURRENT + own + drafts)
    assert {name: array.tobytes() for name, array in found.checkpoint.items()} == {"rest": RECURRENT}
    assert written_back(found) == rows + RECURRENT + drafts


@pytest.mark.parametrize("cells", [3, 5, 7])
def test_a_drafts_rows_are_planes_even_if_it_lags_or_leads(cells):
    found = slotfile.read(slot_file(4) + draft(order=range(cells)))
    rows = found.state(1)["draft.k.0"].view(np.int16)
    assert not found.layout.is_checkpointed and len(rows) == 4
    assert np.array_equal(rows[: cells - 1], KEYS[1:cells]) and not rows[cells - 1 :].any()


def test_a_pictures_rows_carry_its_description():
    listed = token_list.TokenList([7, -1, -1, -1, -1, 8], True, {1: b"a" * 301, 3: b"b"})
    assert token_list.TokenList.from_plane(listed.to_plane([0, 1, 1, 2, 2, 3])) == listed
    with pytest.raises(Unreadable, match="longer"):
        token_list.TokenList([-1, 8], True, {0: b"a" * 301}).to_plane([0, 1])


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (patched(slot_file(), 4, 9), "version 9"),
        (slot_file(3), "version 3"),
        (patched(slot_file(4), 16, 2), "unknown form"),
        (patched(slot_file(4), 44, 1), "ends early"),
        (slot_file(4)[:HEADER_BYTES], "ends early"),
        (patched(slot_file(), 8, 2**31 - 1), "ends early"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_named(data, cause):
    with pytest.raises(Unreadable, match=cause):
        slotfile.read(data)


@pytest.mark.parametrize(
    "data", [slot_file()[:-1], slot_file(order=[4]), slot_file(order=[1, 2, 3, 4, 5])], ids=len
)
def test_a_file_without_all_its_rows_never_passes_for_one_that_has_them(data):
    assert slotfile.read(data).layout != slotfile.read(slot_file()).layout


@given(st.integers(0, 250), st.integers(-(2**31), 2**31 - 1) | st.integers(-1, 9), st.booleans())
def test_a_changed_file_is_refused_or_read_whole(offset, value, transposed):
    with contextlib.suppress(StoreError):
        if found := slotfile.read(patched(slot_file(4, transposed=transposed), offset, value)):
            assert all(len(rows) == found.length for rows in found.state(0).values())
