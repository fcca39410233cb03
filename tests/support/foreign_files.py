"""Other engines' files, written straight from their layouts with none of the product's code."""

import struct
from pathlib import Path

import ml_dtypes
import numpy as np

SAMPLES = Path(__file__).parents[1] / "fixtures" / "samples"


def kestrel_header(version, tokens, layers, heads, width, block=32):
    ids, digest = np.array(tokens, "<i4").tobytes(), 1469598103934665603
    for byte in ids:
        digest = (digest ^ byte) * 1099511628211 % 2**64
    sizes = layers, heads, width, block, len(tokens), heads * width
    return struct.pack("<8IQ24x", 0x564C4B56, version, *sizes, digest) + ids


def kestrel(tokens, planes, *, version=1, block=32):
    """planes: keys and values by turns, each (tokens, heads, width)."""
    parts = [kestrel_header(version, tokens, len(planes) // 2, *planes[0].shape[1:], block)]
    for pair in zip(planes[::2], planes[1::2], strict=True):
        if version == 1:
            parts += [rows[at : at + block].tobytes() for at in range(0, len(tokens), block) for rows in pair]
            continue
        for both in np.stack(pair, axis=1):
            scales = np.abs(both).max(axis=-1, keepdims=True)
            parts += [np.round(both / scales * 127).astype("i1").tobytes(), scales.tobytes()]
    return b"".join(parts)


def colibri(tokens, planes, layers, vocabulary, *, version=1):
    """planes: latent and RoPE part by turns, then the index rows."""
    index = planes[2 * layers :]
    sizes = planes[0].shape[1], planes[1].shape[1], index[0].shape[1] if index else 0, len(index)
    parts = [
        b"COLIKV%d\0" % version + struct.pack("<8i", layers, *sizes, vocabulary, len(tokens), version - 1)
    ]
    for at, token in enumerate(tokens):
        parts.append(struct.pack("<i", token))
        for number, rows in enumerate(planes):
            if version == 2 and number < 2 * layers:
                scale = np.abs(rows[at]).max() / np.float32(448)
                parts += [(rows[at] / scale).astype(ml_dtypes.float8_e4m3fn).tobytes(), scale.tobytes()]
            else:
                parts.append(rows[at].tobytes())
    return b"".join(parts)


def patched(data, offset, value):
    new = value if isinstance(value, bytes) else struct.pack("<i", value)
    return data[:offset] + new + data[offset + len(new) :]
