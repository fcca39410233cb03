"""A prompt's ids and pictures, cut so that the model gets only those that its cache lacks."""

import hashlib
import itertools
from typing import Any, NamedTuple

import torch

from sessionstore import InvalidInput
from sessionstore.adapters.transformers import refusals
from sessionstore.adapters.transformers.identity import bytes_of
from sessionstore.store import pictures
from sessionstore.store.pictures import Picture

# What processors give for pictures, and what they give for each token.
_OF_PICTURES = (
    "pixel_values",
    "pixel_attention_mask",
    "image_grid_thw",
    "image_sizes",
    "spatial_shapes",
    "image_position_ids",
)
_OF_TOKENS = ("token_type_ids", "mm_token_type_ids")
NAMES = (*_OF_PICTURES, *_OF_TOKENS)


class _Piece(NamedTuple):
    """A picture, or one of its tiles."""

    picture: Picture
    tensors: dict[str, Any]


class Inputs:
    def __init__(self, model: Any, ids: list[int], options: dict[str, Any]) -> None:
        given = {name: torch.as_tensor(options[name]) for name in NAMES if options.get(name) is not None}
        self._ids = torch.tensor([ids], device=model.device)
        is_placeholder = [id_ == getattr(model.config, "image_token_id", None) for id_ in ids]
        self._of_tokens = {name: given.pop(name) for name in _OF_TOKENS if name in given}
        for name, types in self._of_tokens.items():
            if types.tolist() != [is_placeholder]:
                raise InvalidInput(f"{name} must be 1 for the tokens of pictures, and 0 for the others")
        runs = _runs(is_placeholder)
        if runs and "pixel_values" not in given:
            raise InvalidInput(
                "the prompt holds an image, which its ids do not describe; give its pixel_values"
            )
        if given and not runs:
            raise InvalidInput(f"{next(iter(given))} is given, but the prompt has no place for an image")
        self._axis, self._pieces = _split(given, runs) if runs else (0, [])
        self.store_ids = pictures.with_pictures(ids, [piece.picture for piece in self._pieces])
        for module in refusals.with_position_shift(model) if "image_grid_thw" in given else ():
            # The model would work these out from the pictures that it gets, which may be only the last ones.
            self._of_tokens["position_ids"] = module.get_rope_index(
                self._ids, image_grid_thw=given["image_grid_thw"], **self._of_tokens
            )[0]
            break

    def between(self, start: int, stop: int) -> dict[str, Any]:
        """The arguments of `generate` that take a cache from `start` to `stop`."""
        new = [piece.tensors for piece in self._pieces if start <= piece.picture.start < stop]
        ids = self._ids[:, :stop]
        return {
            "input_ids": ids,
            "attention_mask": torch.ones_like(ids),
            **{name: tensor[..., :stop] for name, tensor in self._of_tokens.items()},
            **{name: torch.cat([one[name] for one in new], self._axis) for name in (new[0] if new else ())},
        }


def _runs(is_placeholder: list[bool]) -> list[tuple[int, int]]:
    flags = itertools.pairwise([False, *is_placeholder, False])
    edges = [at for at, (before, here) in enumerate(flags) if before != here]
    return list(zip(edges[::2], edges[1::2], strict=True))


def _split(given: dict[str, Any], runs: list[tuple[int, int]]) -> tuple[int, list[_Piece]]:
    """The axis along which pictures lie, and a piece for each run of placeholders. If that is unclear, all are one."""
    pixels, count, axis = given["pixel_values"], len(runs), 0
    sizes: dict[str, Any] = dict.fromkeys(given, 1)
    if "image_grid_thw" in given:  # The patches of all pictures lie in one list.
        sizes["pixel_values"] = given["image_grid_thw"].prod(-1).tolist()
    elif pixels.ndim == 5 and len(pixels) == 1 < count:  # They are the tiles of a batch of one prompt.
        axis = 1
    try:
        parts = {name: tensor.split(sizes[name], axis) for name, tensor in given.items()}
    except (RuntimeError, IndexError):
        parts = {}
    if not parts or any(len(own) != count for own in parts.values()):
        return 0, [_piece((runs[0][0], runs[-1][1]), given)]
    return axis, [_piece(run, {name: own[at] for name, own in parts.items()}) for at, run in enumerate(runs)]


def _piece(run: tuple[int, int], tensors: dict[str, Any]) -> _Piece:
    digest = hashlib.sha256()
    for name, tensor in tensors.items():
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}\n".encode())
        digest.update(bytes_of(tensor).cpu().numpy())
    return _Piece(Picture(*run, digest.digest()), tensors)
