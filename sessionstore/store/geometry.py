"""The shape of a model's per-token state. The store knows planes, not models."""

import functools
import hashlib
import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from sessionstore.common import checks
from sessionstore.common.tensorfile import DTYPES
from sessionstore.errors import InvalidInput
from sessionstore.store.blocks import Blocks
from sessionstore.store.tokens import MAX_TOKENS

State: TypeAlias = dict[str, NDArray[Any]]
Shapes: TypeAlias = dict[str, tuple[str, tuple[int, ...]]]
"""The type and the shape of each array, by name."""

MAX_PLANES = 4096
MAX_ROW_AXES = 8
MAX_BYTES_PER_TOKEN = 32 * 2**20
MAX_IDENTITY_CHARS = 16384

# Our engine's and adapters' identities are made of these keys, whose values are digests and so explain nothing.
_IDENTITY_PARTS = {
    "weights": "the model's weights are others, as after an update or in another quantisation",
    "quantised": "the weights were quantised in another way, or not at all (--weights)",
    "rows": "the type of the state is another (--kv-type)",
    "settings": "the model's settings are others, such as its RoPE scaling, its config or a control vector",
    "kernels": "it was computed by another version of the kernels",
    "cache": "llama.cpp's cache has another form, as with other cache types or flash attention",
    "adapters": "the LoRA adapters or their scales are others",
    "projector": "the projector for pictures (--mmproj) is another",
    "probe": "llama.cpp computes other numbers, as in another build, on another device or with another flag",
}
MAX_CHECKPOINT_ARRAYS = 8192
MAX_CHECKPOINT_BYTES = 2**33


@dataclass(frozen=True, init=False)
class Plane:
    """One named per-token array, such as a layer's keys. `shape` is that of one token's row."""

    name: str
    shape: tuple[int, ...]
    dtype: str

    def __init__(self, name: str, shape: Sequence[int], dtype: DTypeLike = "float32") -> None:
        """Describe a plane.

        Args:
            name: Its key in the dictionaries of state.
            shape: The shape of one token's row.
            dtype: The type of its values, such as "float16", "bfloat16", "float8_e4m3fn" or "int8".
        """
        if checks.name(name, "a plane's name").startswith("__"):
            raise InvalidInput(f"plane names that start with __ are reserved: {name!r}")
        if not isinstance(shape, Sequence) or len(shape) > MAX_ROW_AXES:
            raise InvalidInput(f"plane {name!r} needs a shape of at most {MAX_ROW_AXES} sizes, like (8, 128)")
        sizes = tuple(checks.integer(size, f"each size of plane {name!r}", low=1) for size in shape)
        object.__setattr__(self, "name", name)
        object.__setattr__(self, "shape", sizes)
        object.__setattr__(self, "dtype", _dtype_name(dtype))

    @functools.cached_property
    def row_bytes(self) -> int:
        """The size of one token's row."""
        return math.prod(self.shape) * DTYPES[self.dtype][1]


@dataclass(frozen=True, init=False)
class Geometry:
    """A model's identity and the planes of its state. State serves only an equal geometry.

    >>> Geometry.gqa(model="demo", layers=28, kv_heads=8, head_dim=128).bytes_per_token
    229376
    >>> Geometry("demo", [Plane("codes", (64,), "int8"), Plane("scale", ())]).bytes_per_token
    68
    """

    model: str
    planes: tuple[Plane, ...] = field(repr=False)
    label: str = field(compare=False)
    checkpointed: bool = field(repr=False)

    def __init__(
        self, model: str, planes: Iterable[Plane], *, label: str | None = None, checkpointed: bool = False
    ) -> None:
        """Describe any kind of state.

        Args:
            model: The identity, which must change whenever the same tokens would give other state.
            planes: The per-token arrays. A checkpointed geometry may have none.
            label: A short name for listings, which is no part of the identity.
            checkpointed: Whether some of the state is valid at one position only, as a recurrent layer's is. Such a
                model resumes only where a checkpoint was saved.
        """
        checks.name(model, "the model's identity", max_chars=MAX_IDENTITY_CHARS)
        if not isinstance(checkpointed, bool):
            raise InvalidInput(f"checkpointed must be True or False, not {checkpointed!r:.40}")
        listed = tuple(planes) if isinstance(planes, Iterable) else (planes,)
        fewest = 0 if checkpointed else 1
        if not fewest <= len(listed) <= MAX_PLANES or not all(isinstance(plane, Plane) for plane in listed):
            raise InvalidInput(f"planes must be {fewest} to {MAX_PLANES:,} of Plane(name, shape, dtype)")
        if len({plane.name for plane in listed}) != len(listed):
            raise InvalidInput("two planes have the same name")
        label = model[: checks.MAX_NAME_CHARS] if label is None else checks.name(label, "label")
        object.__setattr__(self, "model", model)
        object.__setattr__(self, "planes", listed)
        object.__setattr__(self, "label", label)
        object.__setattr__(self, "checkpointed", checkpointed)
        if self.bytes_per_token > MAX_BYTES_PER_TOKEN:
            raise InvalidInput(
                f"{self.bytes_per_token:,} bytes a token are more than the limit of {MAX_BYTES_PER_TOKEN:,}"
            )

    @classmethod
    def gqa(
        cls,
        model: str,
        *,
        layers: int,
        kv_heads: int,
        head_dim: int,
        dtype: DTypeLike = "float32",
        label: str | None = None,
    ) -> Self:
        """Describe grouped-query attention, with the planes `k.N` and `v.N` for each layer N.

        Args:
            model: The identity, which must change whenever the same tokens would give other state.
            layers: The number of layers.
            kv_heads: The number of key-value heads.
            head_dim: The width of a head.
            dtype: The type of the values.
            label: A short name for listings, which is no part of the identity.
        """
        shape = (checks.integer(kv_heads, "kv_heads", low=1), checks.integer(head_dim, "head_dim", low=1))
        planes = [Plane(f"{part}.{layer}", shape, dtype) for layer in _layers(layers) for part in "kv"]
        return cls(model, planes, label=label)

    @classmethod
    def mla(
        cls,
        model: str,
        *,
        layers: int,
        kv_lora: int,
        qk_rope: int,
        index_dim: int = 0,
        index_layers: Iterable[int] | None = None,
        dtype: DTypeLike = "float32",
        label: str | None = None,
    ) -> Self:
        """Describe latent attention, with `latent.N` and `rope.N` for each layer N, and then any `index.N`.

        Args:
            model: The identity, which must change whenever the same tokens would give other state.
            layers: The number of layers.
            kv_lora: The width of the latent.
            qk_rope: The width of the RoPE part.
            index_dim: The width of a sparse attention's index, if there is one.
            index_layers: The layers that have an index. By default all do.
            dtype: The type of the values.
            label: A short name for listings, which is no part of the identity.
        """
        widths = {
            "latent": checks.integer(kv_lora, "kv_lora", low=1),
            "rope": checks.integer(qk_rope, "qk_rope", low=1),
        }
        planes = [
            Plane(f"{part}.{layer}", (width,), dtype)
            for layer in _layers(layers)
            for part, width in widths.items()
        ]
        if index_layers is None:
            index_layers = range(layers if index_dim else 0)
        for layer in sorted(checks.integer(at, "an index layer", high=layers - 1) for at in index_layers):
            planes.append(Plane(f"index.{layer}", (checks.integer(index_dim, "index_dim", low=1),), dtype))
        return cls(model, planes, label=label)

    @classmethod
    def from_json(cls, text: str, *, label: str | None = None) -> Self:
        """Read a geometry back.

        Args:
            text: What `to_json` gave.
            label: A short name for listings, which is no part of the identity.
        """
        try:
            fields = json.loads(text)
            planes = [Plane(plane["name"], plane["shape"], plane["dtype"]) for plane in fields["planes"]]
            return cls(fields["model"], planes, label=label, checkpointed=fields.get("checkpointed", False))
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise InvalidInput(f"not the description of a geometry: {error}") from None

    def to_json(self) -> str:
        """Write the identity and the planes as canonical JSON."""
        planes = [{"name": plane.name, "dtype": plane.dtype, "shape": plane.shape} for plane in self.planes]
        kind = {"checkpointed": True} if self.checkpointed else {}
        return json.dumps({"model": self.model, "planes": planes, **kind}, separators=(",", ":"))

    @functools.cached_property
    def fingerprint(self) -> str:
        """The SHA-256 that keys all state of this geometry."""
        return hashlib.sha256(b"sessionstore geometry 1\n" + self.to_json().encode()).hexdigest()

    @functools.cached_property
    def bytes_per_token(self) -> int:
        """The size of one token's rows in all planes."""
        return sum(plane.row_bytes for plane in self.planes)

    def allocate(self, tokens: int) -> State:
        """Make arrays for state.

        Args:
            tokens: How many rows each array has.

        Returns:
            An array for each plane, by name.
        """
        tokens = checks.integer(tokens, "the number of tokens", high=MAX_TOKENS)
        return {
            plane.name: np.zeros((tokens, *plane.shape), numpy_dtype(plane.dtype)) for plane in self.planes
        }


@functools.cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if name.startswith(("bfloat16", "float8_")):
        import ml_dtypes  # It is slow to import, and most commands never need it.

        scalar: type[np.generic] = getattr(ml_dtypes, name)
        return np.dtype(scalar)
    return np.dtype(name)


def shapes_of(arrays: Mapping[str, NDArray[Any] | Blocks]) -> Shapes:
    return {name: (array.dtype.name, array.shape) for name, array in arrays.items()}


def size_of(shapes: Shapes) -> int:
    return sum(math.prod(shape) * DTYPES[dtype][1] for dtype, shape in shapes.values())


def describe_arrays(shapes: Shapes) -> str:
    kinds = Counter(
        f"{name.partition('.')[0]} {dtype}{list(shape)}" for name, (dtype, shape) in shapes.items()
    )
    return ", ".join(f"{count} × {kind}" for kind, count in kinds.items())


def describe(geometry: Geometry) -> str:
    """Such as `30 × k float32[3, 64], 30 × v float32[3, 64]; 46,080 bytes a token`."""
    planes = describe_arrays({plane.name: (plane.dtype, plane.shape) for plane in geometry.planes})
    rows = f"{planes}; {geometry.bytes_per_token:,} bytes a token" if planes else "no rows"
    return f"{rows}, and checkpoints" if geometry.checkpointed else rows


def difference(stored: Geometry, wanted: Geometry) -> str:
    """What keeps `stored` state from serving `wanted`, as a phrase."""
    theirs_by_key, ours_by_key = (dict(re.findall(r"(\w+)=(\S+)", each.model)) for each in (stored, wanted))
    changed = [key for key in theirs_by_key | ours_by_key if theirs_by_key.get(key) != ours_by_key.get(key)]
    if "weights" in changed and stored.label != wanted.label:
        return f"its model is {stored.label}, not {wanted.label}"
    if "rows" in changed and "kernels" in theirs_by_key.keys() & ours_by_key.keys():
        return _IDENTITY_PARTS["rows"]
    if stored.checkpointed != wanted.checkpointed:
        return "it has checkpoints" if stored.checkpointed else "it has no checkpoints"
    if len(stored.planes) != len(wanted.planes):
        return f"it has {len(stored.planes)} planes (layers × parts), not {len(wanted.planes)}"
    for theirs, ours in zip(stored.planes, wanted.planes, strict=True):
        for what in ("name", "dtype", "shape"):
            if getattr(theirs, what) != getattr(ours, what):
                values = f"{getattr(theirs, what)}, not {getattr(ours, what)}"
                advice = (
                    f"; {_IDENTITY_PARTS['rows']}" if what == "dtype" and "weights" in ours_by_key else ""
                )
                return f"its plane {theirs.name} has {what} {values}{advice}"
    for key in changed[:1]:
        return (
            _IDENTITY_PARTS.get(key)
            or f"its {key} is {theirs_by_key.get(key)!s:.80}, not {ours_by_key.get(key)!s:.80}"
        )
    return f"its model is {stored.model:.200}, not {wanted.model:.200}"


def finite_rows(planes: Iterable[NDArray[Any]], length: int) -> int:
    """How many of the first `length` rows come before any NaN or infinity."""
    for rows in planes:
        is_finite = np.isfinite(rows[:length]).all(axis=tuple(range(1, rows.ndim)))
        length = length if is_finite.all() else int(is_finite.argmin())
    return length


def _dtype_name(dtype: Any) -> str:
    """It also takes another library's type that prints as `torch.bfloat16` does."""
    try:
        printed = str(dtype).rpartition(".")[2]
        name = printed if printed in DTYPES else np.dtype(dtype).name
    except (TypeError, ValueError):
        name = None
    if dtype is None or name not in DTYPES:
        raise InvalidInput(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r:.40}")
    return str(name)


def _layers(layers: int) -> range:
    return range(checks.integer(layers, "layers", low=1, high=MAX_PLANES // 2))
