"""Find out what a llama-server is running, and whether its state can be stored, by trying."""

import glob
import logging
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash

from sessionstore import Geometry, Store, StoreError
from sessionstore.adapters.llamacpp import prompts, scratch
from sessionstore.adapters.llamacpp.endpoint import Attached, Endpoint, Rejected, Unreachable
from sessionstore.adapters.llamacpp.slotfile import Layout, Uncuttable
from sessionstore.adapters.llamacpp.slots import SlotCache, Slots
from sessionstore.common import caches, checks
from sessionstore.geometry import State

log = logging.getLogger(__name__)

_PROBE = "A store keeps what the model computed, and checks it first."
_CUT = 5
# Flags that change the rows and that the server does not report. Cache types show in its files, adapters in its API.
_STATE_FLAGS = re.compile(r"--(rope|yarn|control-vector|override-kv|grp-attn)|-ga[nw]$")


@dataclass(frozen=True)
class Facts:
    """What the server says of itself. If any of it changes, the server is probed again."""

    starts: int
    process_mark: str
    model_path: str
    file_times: tuple[int, ...]
    slots: int
    context: int
    adapters: tuple[tuple[str, float], ...]

    @property
    def name(self) -> str:
        return Path(self.model_path).name[: checks.MAX_NAME_CHARS] or "llama.cpp"


def facts_of(endpoint: Endpoint) -> Facts:
    starts, props = endpoint.describe()
    try:
        file = endpoint.model_file or Path(props["model_path"])
        status = file.stat() if os.path.exists(file) else None  # False in a folder closed to us, too
        return Facts(
            starts,
            props.get("media_marker", ""),  # random in each process
            props["model_path"],
            (status.st_ino, status.st_size, status.st_mtime_ns) if status else (),
            props["total_slots"],
            props["default_generation_settings"]["n_ctx"],
            tuple((lora["path"], lora["scale"]) for lora in endpoint.call("/lora-adapters") if lora["scale"]),
        )
    except (KeyError, TypeError):
        raise Rejected(502, f"{endpoint.url} does not describe one loaded model") from None


def probe(endpoint: Endpoint, facts: Facts, store: Store) -> SlotCache | str:
    """A cache that has survived a save, a cut and a restore, or else why there is none."""
    assert endpoint.slot_dir is not None
    if isinstance(endpoint, Attached):
        log.info(
            "llama-server does not reveal its RoPE settings or control vectors: repeat such flags in --llama-args. "
            "It must run with --cache-ram 0, or one user's prompt may speed up another's",
            extra={"notice": True},
        )
    try:
        scratch.remove_leftovers(endpoint.slot_dir)
        try:
            slots = Slots(endpoint, in_memory=True)
            layout, rows_digest = _try_out(slots)
        except StoreError:  # under another account or in a container, it cannot follow the link
            slots = Slots(endpoint, in_memory=False)
            layout, rows_digest = _try_out(slots)
        identity = _identity(endpoint, facts, layout, rows_digest)
    except Unreachable:
        raise
    except (StoreError, OSError) as error:
        log.warning("serving without the store: %s", error, extra={"notice": True})
        return str(error)
    return SlotCache(slots, store, layout, Geometry(identity, layout.planes, label=facts.name))


def _try_out(slots: Slots) -> tuple[Layout, str]:
    ids = prompts.tokenize(slots.endpoint, _PROBE)
    layout, state = _computed(slots, ids)
    digests = {_digest(state), _digest(_computed(slots, ids)[1])}
    with slots.restoring(0, layout, ids[:_CUT]) as target:
        for name, rows in target.items():
            rows[...] = state[name][:_CUT]
    with slots.saved(0, 0) as back:
        if back is None or _digest(back.state(0)) != _digest(
            {name: rows[:_CUT] for name, rows in state.items()}
        ):
            raise Uncuttable("rows do not come back from a slot as they went in")
    if slots.compute(0, ids) != _CUT:
        raise Uncuttable("llama-server does not use a restored prefix")
    slots.erase(0)
    return layout, digests.pop() if len(digests) == 1 else "varies"


def _computed(slots: Slots, ids: list[int]) -> tuple[Layout, State]:
    slots.erase(0)
    slots.compute(0, ids)
    with slots.saved(0, 0) as found:
        if found is None or found.ids[: len(ids)] != ids:
            raise Uncuttable("a saved slot lacks its prompt")
        return found.layout, {name: rows[: len(ids)].copy() for name, rows in found.state(0).items()}


def _digest(state: State) -> str:
    return xxhash.xxh3_64_hexdigest(b"".join(np.ascontiguousarray(rows).tobytes() for rows in state.values()))


def _identity(endpoint: Endpoint, facts: Facts, layout: Layout, rows_digest: str) -> str:
    """The probe's own rows are part of it, which catches a setting that nobody declared."""
    file = endpoint.model_file or Path(facts.model_path)
    if not os.path.isfile(file):
        raise StoreError(f"the model's file {file} cannot be read from here; name it with --model")
    split = re.fullmatch(r"(.*)-\d{5}(-of-\d{5}\.gguf)", file.name)
    parts = sorted(file.parent.glob(f"{glob.escape(split[1])}-*{split[2]}")) if split else [file]
    weights = [caches.remembered_digest(part, remember=True) for part in parts]
    adapters = [
        (caches.remembered_digest(Path(path), remember=True), scale) for path, scale in facts.adapters
    ]
    fields = {
        "weights": weights,
        "cache": layout.meaning,
        "adapters": adapters,
        "settings": _state_flags(endpoint.flags),
    }
    digests = " ".join(
        f"{name}={xxhash.xxh3_128_hexdigest(repr(value).encode())}" for name, value in fields.items()
    )
    return f"llama.cpp {digests} probe={rows_digest}"


def _state_flags(flags: Sequence[str]) -> list[str]:
    kept, is_kept = [], False
    for word in flags:
        if re.match("--?[a-z]", word):
            is_kept = bool(_STATE_FLAGS.match(word))
        if is_kept:
            kept.append(word)
    return kept
