"""See a tensor of any library as a NumPy array. NumPy's own `from_dlpack` knows neither bfloat16 nor 8-bit floats."""

import ctypes
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from sessionstore.errors import InvalidInput
from sessionstore.store.geometry import numpy_dtype


class _SpeaksDlpack(Protocol):
    def __dlpack_device__(self) -> tuple[Any, int]: ...


Tensor: TypeAlias = NDArray[Any] | _SpeaksDlpack

_HOST_DEVICES = (1, 3, 11)  # The CPU, and memory that CUDA or ROCm has pinned.
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat"}
_FLOAT8 = {10: "e4m3fn", 11: "e4m3fnuz", 12: "e5m2", 13: "e5m2fnuz", 14: "e8m0fnu"}
_READ_ONLY, _COPIED = 1, 2
_VERSIONED_HEADER_BYTES = 32

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Memory:
    """It keeps the capsule, which lets go of the tensor once the last array is gone."""

    def __init__(self, capsule: object, tensor: _DLTensor, *, is_read_only: bool) -> None:
        self._capsule, size = capsule, tensor.bits // 8
        strides = tuple(size * step for step in tensor.strides[: tensor.ndim]) if tensor.strides else None
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data + tensor.byte_offset, is_read_only),
            "shape": tuple(tensor.shape[: tensor.ndim]),
            "strides": strides,
            "typestr": f"=u{size}",
        }


def as_array(tensor: Tensor, *, what: str = "the tensor") -> NDArray[Any]:
    """See a tensor in host memory as a NumPy array, without a copy. It takes bfloat16 and 8-bit floats too.

    Args:
        tensor: A NumPy array, or anything that speaks DLPack.
        what: What an error calls it.
    """
    if isinstance(tensor, np.ndarray):
        return tensor
    capsule = _capsule_of(tensor, what)
    name, flags = _name_of(capsule), 0
    address = _address_in(capsule, name)
    if name == b"dltensor_versioned":
        address += _VERSIONED_HEADER_BYTES
        flags = ctypes.c_uint64.from_address(address - 8).value
    found = _DLTensor.from_address(address)
    dtype = _dtype_of(found, what)
    if 0 in (shape := found.shape[: found.ndim]):
        return np.empty(shape, dtype)
    if not found.data:
        raise InvalidInput(f"{what} has no memory, as after it was offloaded; bring it back first")
    # What is written to a copy never reaches the caller.
    return np.asarray(_Memory(capsule, found, is_read_only=bool(flags & (_READ_ONLY | _COPIED)))).view(dtype)


def _capsule_of(tensor: Any, what: str) -> object:
    if not hasattr(tensor, "__dlpack__"):
        raise InvalidInput(
            f"{what} must be a NumPy array or a tensor that speaks DLPack, not {type(tensor).__name__}"
        )
    try:
        if tensor.__dlpack_device__()[0] not in _HOST_DEVICES:
            raise BufferError("it is on a device")
        try:
            return tensor.__dlpack__(max_version=(1, 0))
        except TypeError:  # Before version 1, the protocol had no such argument.
            return tensor.__dlpack__()
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidInput(
            f"{what} cannot be used in place ({error}); give a plain tensor in host memory, as .detach().cpu() does"
        ) from None


def _dtype_of(tensor: _DLTensor, what: str) -> np.dtype[Any]:
    if tensor.lanes == 1 and tensor.code in _FLOAT8:
        return numpy_dtype(f"float8_{_FLOAT8[tensor.code]}")
    if tensor.lanes == 1 and tensor.code in _KINDS and tensor.bits in (8, 16, 32, 64):
        return numpy_dtype(f"{_KINDS[tensor.code]}{tensor.bits}")
    raise InvalidInput(f"{what} has a type that the store does not know; give a view of it as uint8")
