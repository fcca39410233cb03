"""Find out what a llama-server is running, and whether its state can be stored, by trying."""

import glob
import logging
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from sessionstore import Geometry, Plane, StoreError
from sessionstore.adapters.llamacpp import scratch
from sessionstore.adapters.llamacpp.endpoint import Attached, Endpoint, Rejected, Unreachable
from sessionstore.adapters.llamacpp.slotfile import Layout, Uncuttable
from sessionstore.adapters.llamacpp.slots import SlotApi, SlotFiles
from sessionstore.common import caches, checks
from sessionstore.geometry import State

log = logging.getLogger(__name__)

_PROBE = "A store keeps what the model computed, and checks it first."
_CUT = 5
# These flags change the rows, and the server does not report them. Its files show cache types, and its API adapters.
_STATE_FLAGS = r"--(rope|yarn|control-vector|override-kv|grp-attn)|-ga[nw]$"
# With these too, they are all that a session needs to get its own model and state back.
_MODEL_FLAGS = _STATE_FLAGS + r"|--(lora|cache-type-[kv]$|chat-template|flash-attn$)|-(ct[kv]|fa)$"
_SAMPLING = {"temperature": "temperature", "top_p": "top_p", "top_k": "top_k", "min_p": "min_p"}
_SAMPLING |= {"repetition_penalty": "repeat_penalty"}


@dataclass(frozen=True)
class Facts:
    """What the server says of itself. If any of it changes, the server is probed again."""

    process: tuple[int, str]
    model_path: str
    slots: int
    context: int
    adapters: tuple[tuple[str, float], ...]
    end_token: str
    sampling: dict[str, Any]
    """Its defaults, which it takes from the GGUF file and from its flags."""
    file_stamps: dict[Path, tuple[int, ...]] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return Path(self.model_path).name[: checks.MAX_NAME_CHARS] or "llama.cpp"

    def has_other_files_than(self, earlier: "Facts") -> bool:
        return any(earlier.file_stamps.get(file, now) != now for file, now in self.file_stamps.items())


@dataclass(frozen=True)
class Probed:
    facts: Facts
    geometry: Geometry
    files: SlotFiles | None
    """None if its state cannot be stored."""
    why_no_cache: str = ""


def facts_of(endpoint: Endpoint) -> Facts:
    starts, props = endpoint.describe()
    try:
        settings = props["default_generation_settings"]
        facts = Facts(
            (starts, props.get("media_marker", "")),  # The marker is random in each process.
            props["model_path"],
            props["total_slots"],
            settings["n_ctx"],
            tuple((lora["path"], lora["scale"]) for lora in endpoint.call("/lora-adapters") if lora["scale"]),
            props.get("eos_token", ""),
            {ours: max(0, round(settings["params"][theirs], 6)) for ours, theirs in _SAMPLING.items()},
        )
    except (KeyError, TypeError):
        raise Rejected(502, f"{endpoint.url} does not describe one loaded model") from None
    files = [*_model_files(endpoint, facts), *(Path(path) for path, _ in facts.adapters)]
    return replace(
        facts, file_stamps={file: caches.stamp(file.stat()) for file in files if os.path.isfile(file)}
    )


def probe(endpoint: Endpoint, facts: Facts) -> Probed:
    """Its state is stored only if a short prompt survives a save, a cut and a restore."""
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
            api = SlotApi(endpoint, in_memory=True)
            layout, rows_digest = _try_out(api)
        except StoreError:
            # Under another account or in a container, it cannot follow the link to our memory.
            api = SlotApi(endpoint, in_memory=False)
            layout, rows_digest = _try_out(api)
        identity = _identity(endpoint, facts, layout, rows_digest)
    except Unreachable:
        raise
    except (StoreError, OSError) as error:
        log.warning("serving without the store: %s", error, extra={"notice": True})
        return without_cache(facts, str(error))
    return Probed(facts, Geometry(identity, layout.planes, label=facts.name), SlotFiles(api, layout))


def without_cache(facts: Facts, why: str) -> Probed:
    return Probed(facts, Geometry("llama.cpp, without state", [Plane("none", ())]), None, why)


def _model_files(endpoint: Endpoint, facts: Facts) -> list[Path]:
    file = endpoint.model_file or Path(facts.model_path)
    split = re.fullmatch(r"(.*)-\d{5}(-of-\d{5}\.gguf)", file.name)
    return sorted(file.parent.glob(f"{glob.escape(split[1])}-*{split[2]}")) if split else [file]


def _try_out(slots: SlotApi) -> tuple[Layout, str]:
    ids = slots.endpoint.tokenize(_PROBE)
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
    return layout, digests.pop() if len(digests) == 1 else "varies"


def _computed(slots: SlotApi, ids: list[int]) -> tuple[Layout, State]:
    slots.compute(0, ids, reuse=False)
    with slots.saved(0, 0) as found:
        if found is None or found.ids[: len(ids)] != ids:
            raise Uncuttable("a saved slot lacks its prompt")
        return found.layout, {name: rows[: len(ids)].copy() for name, rows in found.state(0).items()}


def _digest(state: State) -> str:
    return xxhash.xxh3_64_hexdigest(b"".join(np.ascontiguousarray(rows).tobytes() for rows in state.values()))


def _identity(endpoint: Endpoint, facts: Facts, layout: Layout, rows_digest: str) -> str:
    """The probe's own rows are part of it, which catches a setting that nobody declared."""
    parts = _model_files(endpoint, facts)
    if not parts or not os.path.isfile(parts[0]):
        raise StoreError(
            f"the model's file {facts.model_path} cannot be read from here; name it with --model"
        )
    weights = [caches.remembered_digest(part, remember=True) for part in parts]
    adapters = [
        (caches.remembered_digest(Path(path), remember=True), scale) for path, scale in facts.adapters
    ]
    fields = {
        "weights": weights,
        "cache": layout.meaning,
        "adapters": adapters,
        "settings": _matching(endpoint.flags, _STATE_FLAGS),
    }
    digests = " ".join(
        f"{name}={xxhash.xxh3_128_hexdigest(repr(value).encode())}" for name, value in fields.items()
    )
    return f"llama.cpp {digests} probe={rows_digest}"


def model_flags(flags: Sequence[str]) -> list[str]:
    """What a session may remember of llama-server's flags. None of them holds a key, or makes it write a file."""
    return _matching(flags, _MODEL_FLAGS)


def _matching(flags: Sequence[str], pattern: str) -> list[str]:
    """The flags that match, with their values."""
    kept, is_kept = [], False
    for word in flags:
        if re.match("--?[a-z]", word):
            is_kept = bool(re.match(pattern, word))
        if is_kept:
            kept.append(word)
    return kept
