import base64
import struct

import numpy as np


def picture_part(seed, width=48, height=32):
    """A message's part that holds random pixels, as a BMP file."""
    pixels = np.random.default_rng(seed).bytes(3 * width * height)
    header = struct.pack("<2sI4xIIiiHH24x", b"BM", 54 + len(pixels), 54, 40, width, height, 1, 24)
    url = f"data:image/bmp;base64,{base64.b64encode(header + pixels).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}
