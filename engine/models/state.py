"""The types that rows of state are kept in. As int8, each of a family's planes becomes two: codes and scales."""

import functools

from sessionstore.engine.kernels.layout import BLOCK
from sessionstore.engine.kernels.quantisation import Quantised, block_count
from sessionstore.engine.kernels.reference import Rows
from sessionstore.store.geometry import Geometry, Plane, State

KV_TYPES = ("float32", "float16", "int8")


@functools.cache
def quantised_names(plane: str) -> tuple[str, str]:
    """Neither has the plane's own name, so that nothing takes the codes for values."""
    part, _, layer = plane.partition(".")
    return f"{part}_codes.{layer}", f"{part}_scales.{layer}"


def kept_as(kv_type: str, geometry: Geometry) -> Geometry:
    planes = []
    for plane in geometry.planes:
        if kv_type == "int8":
            (codes, scales), (*heads, width) = quantised_names(plane.name), plane.shape
            planes.append(Plane(codes, (*heads, block_count(width) * BLOCK), "int8"))
            planes.append(Plane(scales, (*heads, block_count(width)), "float16"))
        else:
            planes.append(Plane(plane.name, plane.shape, kv_type))
    return Geometry(geometry.model, planes, label=geometry.label, checkpointed=geometry.checkpointed)


def rows_of(state: State, plane: str) -> Rows:
    if plane in state:
        return state[plane]
    codes, scales = quantised_names(plane)
    return Quantised(state[codes], state[scales])
