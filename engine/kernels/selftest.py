"""The compiled kernels read NumPy's arrays through private layouts. Check those before trusting any result."""

import ctypes

import numpy as np

from sessionstore.engine.kernels import layout
from sessionstore.engine.kernels.reference import Kernels


def require_known_layouts() -> None:
    """Read an array as the kernels would. A pointer is followed only once it is known to be the right one."""
    array = np.zeros((2, 3, 5), np.float16)
    arguments = (array,)

    def words(address: int, count: int = 1) -> list[int]:
        return list((ctypes.c_int64 * count).from_address(address))

    at = id(array)
    if not (
        words(id(arguments) + layout.TUPLE_ITEMS) == [at]
        and words(at + layout.ARRAY_DATA) == [array.ctypes.data]
        and words(at + layout.ARRAY_AXES)[0] & 0xFF == array.ndim
        and words(at + layout.ARRAY_DTYPE) == [id(array.dtype)]
        and words(id(array.dtype) + layout.DTYPE_CHARACTER)[0] & 0xFF == ord(array.dtype.char)
        and tuple(words(words(at + layout.ARRAY_SHAPE)[0], 3)) == array.shape
        and tuple(words(words(at + layout.ARRAY_STRIDES)[0], 3)) == array.strides
    ):
        raise RuntimeError(
            f"NumPy {np.__version__} lays its arrays out in a way that the kernels do not know"
        )


def require_known_answers(kernels: Kernels) -> None:
    """A product, a norm and attention, plain and quantised, against the reference."""
    x = np.sin(np.arange(3 * 32, dtype=np.float32)).reshape(3, 32)
    weights = np.cos(np.arange(32 * 32, dtype=np.float32)).reshape(32, 32).astype(np.float16)

    def answer(kernels: Kernels) -> np.typing.NDArray[np.float32]:
        rows = kernels.rms_norm(kernels.linear("check", [weights], always_used=False)(x), x[0], 1e-5)
        heads, codes = np.ascontiguousarray(rows).reshape(3, 2, 16), kernels.quantise_rows(x)
        parts = (
            kernels.attend(heads, [heads], heads, 0, 0.25).reshape(3, 32),
            kernels.attend(x[:, None], [codes], codes, 0, 0.25)[:, 0],
            *(kernels.quantised_product(x, weights, bits) for bits in (4, 8)),
        )
        return np.stack(parts)

    if not np.abs(answer(kernels) - answer(Kernels())).max() < 1e-3:
        raise RuntimeError("the compiled kernels give a wrong answer to a known question")
