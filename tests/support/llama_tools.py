"""llama.cpp's own tools. Its source folder is in $LLAMA_CPP_SOURCE, and its programs on the PATH."""

import os
import subprocess
from pathlib import Path


def source():
    return Path(os.environ["LLAMA_CPP_SOURCE"])


def quantise(wide, kind, *flags):
    target = wide.with_stem(f"{wide.stem}-{kind}")
    subprocess.run(["llama-quantize", *flags, wide, target, kind], check=True, capture_output=True)
    return target
