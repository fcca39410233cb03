import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sessionstore import InvalidInput, Store, StoreError
from sessionstore.formats import export_session, import_session, inspect_file
from sessionstore.formats.own import TRANSCRIPT_FORMAT
from tests.support.foreign_files import SAMPLES, patched
from tests.support.state import file_at, ids, payloads, said, save

KESTREL, COLIBRI = ((SAMPLES / name).read_bytes() for name in ("kestrel-v1.kv", "colibri-v1.coli_kv"))
HUGE = 2**31 - 1

BAD = {
    "empty": (b"", "begins with"),
    "the magic of Kestrel's docs": (patched(KESTREL, 0, b"VLKV"), "begins with b'VLKV"),
    "version": (patched(KESTREL, 4, 3), "version is 3"),
    "layers": (patched(KESTREL, 8, HUGE), "layers"),
    "heads": (patched(KESTREL, 12, 7), "7 heads of 4 disagree with D = 8"),
    "block": (patched(KESTREL, 20, 0), "block size"),
    "count": (patched(KESTREL, 24, HUGE), "count of tokens"),
    "count within the limit": (patched(KESTREL, 24, 2**24), "its size is 9,304"),
    "hash": (patched(KESTREL, 32, 1), "token hash"),
    "negative id": (patched(KESTREL, 64, -1), "token id at position 0"),
    "cut": (KESTREL[:-1], "its size is 9,303"),
    "cut header": (KESTREL[:30], "cut short"),
    "rotated codes": (patched(COLIBRI, 6, b"3"), "COLIKV3"),
    "unknown Colibrì": (patched(COLIBRI, 6, b"9"), "COLIKV9"),
    "latent": (patched(COLIBRI, 12, HUGE), "bytes a token"),
    "index layers": (patched(COLIBRI, 24, 4), "index layers"),
    "vocabulary": (patched(COLIBRI, 28, 101), "id in record 1"),
    "records": (patched(COLIBRI, 32, HUGE), "count of records"),
    "tag": (patched(COLIBRI, 36, 1), "format tag"),
    "no record": (COLIBRI[:50], "no complete record"),
    "other JSON": (b'{"a": 1}', "no export"),
    "deep JSON": (
        b'{"format": "%b", "a":' % TRANSCRIPT_FORMAT.encode() + b"[" * 100_000,
        "JSON cannot be read",
    ),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_file_names_its_field_before_any_large_allocation(case, store, tmp_path):
    data, cause = BAD[case]
    (tmp_path / "bad").write_bytes(data)
    tracemalloc.start()
    with pytest.raises(InvalidInput, match=cause):
        import_session(store, tmp_path / "bad")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2**22 and not store.sessions() and not payloads(store.path)


def sound_files(folder):
    with Store(folder / "source") as store:
        save(store, ids(3), "s", messages=said("hi"))
        for name in ("s.safetensors", "s.json"):
            export_session(store, "s", folder / name)
        ours = [folder / "s.safetensors", folder / "s.json", file_at(store, "s", 0)]
    return [KESTREL, COLIBRI, *(path.read_bytes() for path in ours)]


def imports_whole_or_not_at_all(store, path, data):
    path.write_bytes(data)
    try:
        is_sound = not inspect_file(path).problem
    except StoreError:
        is_sound = False
    try:
        done = import_session(store, path, session="s")
    except StoreError:
        assert not store.sessions() and not store.stats().segments
        return
    session = store.session("s")
    assert is_sound and store.load(session.geometry, session.tokens).length == done.cached_tokens
    store.delete("s")


def test_any_change_to_a_file_imports_whole_or_not_at_all(store, tmp_path):
    change = st.tuples(
        st.integers(0, 70) | st.integers(0, 1500),
        st.binary(min_size=1, max_size=2) | st.sampled_from([0, -1, 1, 2**16, HUGE, b'"', b"[]", b"null"]),
    )

    @settings(max_examples=400)
    @given(
        st.sampled_from(sound_files(tmp_path)), st.lists(change, max_size=3), st.none() | st.integers(0, 2000)
    )
    def check(data, changes, cut):
        for offset, value in changes:
            data = patched(data, offset, value)
        imports_whole_or_not_at_all(store, tmp_path / "changed", data[:cut])

    check()
