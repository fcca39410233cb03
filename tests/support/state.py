"""State whose every row depends on all the ids up to it, so that a row from the wrong place shows."""

import numpy as np

from sessionstore import Geometry

GEOMETRY = Geometry.gqa(model="test", layers=2, kv_heads=2, head_dim=4)
HYBRID = Geometry("hybrid", GEOMETRY.planes, checkpointed=True)
RECURRENT = Geometry("recurrent", [], checkpointed=True)


def ids(count, first=0):
    return list(range(first, first + count))


def state_of(tokens, geometry=GEOMETRY):
    running, seeds = 7, []
    for token in tokens:
        running = (running * 1_000_003 + int(token) + 1) % 16_777_213
        seeds.append(running)
    state = geometry.allocate(len(tokens))
    for number, rows in enumerate(state.values()):
        flat = rows.reshape(len(tokens), -1) if tokens else rows
        if tokens:
            values = np.array(seeds)[:, None] + 31 * number + np.arange(flat.shape[1])
            flat[...] = values if rows.itemsize >= 4 else values % 127
    return state


def checkpoint_of(tokens):
    """It holds the last ids, so that a search finds it, and its shapes depend on the position."""
    return {
        "ssm.0": state_of(tokens)["k.0"][-1].repeat(8, axis=1),
        "window": np.array(tokens[-9:], np.int32),
        "count": np.array(len(tokens), np.int32),
    }


def save(store, tokens, session=None, geometry=GEOMETRY, at=(), **options):
    """A checkpointed geometry gets checkpoints at these positions and at the end."""
    if geometry.checkpointed:
        options["checkpoints"] = {end: checkpoint_of(tokens[:end]) for end in (*at, len(tokens)) if end}
    return store.save(geometry, tokens, state_of(tokens, geometry), session=session, **options)


def load(store, tokens, geometry=GEOMETRY, **options):
    """A hit, whose rows and checkpoint have been checked."""
    hit = store.load(geometry, tokens, **options)
    start = options.get("start", 0)
    for name, rows in state_of(tokens[: hit.length], geometry).items():
        assert hit.state[name][: max(0, hit.length - start)].tobytes() == rows[start:].tobytes(), name
    expected = checkpoint_of(tokens[: hit.length]) if geometry.checkpointed and hit.length else None
    np.testing.assert_equal(hit.checkpoint, expected)
    return hit


def checkpoints_of(store, session=None, user=None):
    return [found for segment in store.segments(session=session, user=user) for found in segment.checkpoints]


def positions(store, session=None, user=None):
    return sorted(found.position for found in checkpoints_of(store, session, user))


def said(*texts):
    return [{"role": "user", "content": text} for text in texts]


def payloads(root):
    return sorted(path for path in (root / "payloads").rglob("*") if path.is_file())


def payload_bytes(root):
    return sum(path.stat().st_size for path in payloads(root))


def file_at(store, session, index, user=None):
    return store.path / store.segments(session=session, user=user)[index].path


def flip(path, offset=-40):
    data = bytearray(path.read_bytes())
    data[offset] ^= 0x10
    path.write_bytes(data)


def snapshot(root):
    return {
        path: path.read_bytes() for path in root.rglob("*") if path.is_file() and path.name[-4:] != "-shm"
    }


def holders(root, secret):
    """The files that hold this text, or this run of ids."""
    needle = secret.encode() if isinstance(secret, str) else np.array(secret, "<i4").tobytes()
    return [path.name for path, data in snapshot(root).items() if needle in data]


def spoil(store, geometry, tokens, position, value=np.nan, plane=0):
    """Store these tokens' rows again in sound files, with one bad number. Opaque bytes get float16's NaN."""
    hit = store.load(geometry, tokens)
    row = list(hit.state.values())[plane][position].reshape(-1)
    if row.dtype.kind in "iu":
        row.view(np.uint8)[:2] = 0xFF, 0x7F
    else:
        row[0] = value
    store.discard(geometry, tokens)
    store.save(geometry, tokens[: hit.length], hit.state)


def contents(store, name):
    return [message["content"] for message in store.session(name).messages]
