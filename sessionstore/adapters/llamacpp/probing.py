"""Find out what a llama-server is running, and whether its state can be stored, by trying."""

import glob
import logging
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from sessionstore import Geometry, Plane, StoreError
from sessionstore.adapters.llamacpp import flags, slots
from sessionstore.adapters.llamacpp.blocks import Unreadable
from sessionstore.adapters.llamacpp.endpoint import Attached, Endpoint, Rejected, Unreachable
from sessionstore.adapters.llamacpp.slotfile import Layout
from sessionstore.adapters.llamacpp.slots import OWN_CHECKPOINT_DISTANCE, SlotApi, SlotFiles, copied
from sessionstore.common import checks
from sessionstore.runtime import caches
from sessionstore.store.geometry import Shapes, State, shapes_of

log = logging.getLogger(__name__)

_PROBE = "A store keeps what the model computed, and checks it first."
_CUT = 5
_SAMPLING = {"temperature": "temperature", "top_p": "top_p", "top_k": "top_k", "min_p": "min_p"}
_SAMPLING |= {"repetition_penalty": "repeat_penalty"}
_SIGNED_SAMPLING = ("presence_penalty", "frequency_penalty")


@dataclass(frozen=True)
class Facts:
    """What the server says of itself. If any of it changes, the server is probed again."""

    process: tuple[int, str]
    model_path: str
    slots: int
    context: int
    adapters: tuple[tuple[str, float], ...]
    end_token: str
    template: str
    sampling: dict[str, Any]
    """Its defaults, which it takes from the GGUF file and from its flags."""
    modalities: tuple[str, ...]
    """What it takes beside text, such as "vision"."""
    projector: Path | None
    """The file of its vision weights, if its flags are known."""
    file_stamps: dict[Path, tuple[int, ...]] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return Path(self.model_path).name[: checks.MAX_NAME_CHARS] or "llama.cpp"

    @property
    def media_marker(self) -> str:
        """What stands for a picture in a rendered prompt."""
        return self.process[1] or "<__media__>"

    @property
    def has_changed_files(self) -> bool:
        return _stamps(self.file_stamps) != self.file_stamps

    def has_other_files_than(self, earlier: "Facts") -> bool:
        return any(earlier.file_stamps.get(file, now) != now for file, now in self.file_stamps.items())


@dataclass(frozen=True)
class Probed:
    facts: Facts
    geometry: Geometry
    files: SlotFiles | None
    """None if its state cannot be stored."""
    why_no_cache: str = ""
    checkpoint_shapes: Shapes = field(default_factory=dict)
    """Those of the probe's short prompt."""
    media_tokens: dict[bytes, int] = field(default_factory=dict, compare=False)
    """How many tokens the latest pictures took, by their digests."""

    @property
    def why_no_media(self) -> str:
        """Empty if the state of pictures and sounds can be stored."""
        if self.files is None or self.files.layout.keeps_media:
            return self.why_no_cache
        if self.files.layout.is_packed:
            return "the request holds media, and the projector's file is unknown; give its --mmproj in --llama-args"
        return "the request holds media, whose state this build of llama-server cannot save"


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
            props.get("chat_template", ""),
            {ours: max(0, round(settings["params"][theirs], 6)) for ours, theirs in _SAMPLING.items()}
            | {name: round(settings["params"][name], 6) for name in _SIGNED_SAMPLING},
            tuple(kind for kind, is_taken in props.get("modalities", {}).items() if is_taken),
            flags.projector(endpoint.flags),
        )
    except (KeyError, TypeError):
        raise Rejected(502, f"{endpoint.url} does not describe one loaded model") from None
    files = [*_model_files(endpoint, facts), *(Path(path) for path, _ in facts.adapters)]
    files += [facts.projector] if facts.projector else []
    return replace(facts, file_stamps=_stamps(files))


def _stamps(files: Iterable[Path]) -> dict[Path, tuple[int, ...]]:
    return {file: caches.stamp(file.stat()) for file in files if os.path.isfile(file)}


def probe(endpoint: Endpoint, facts: Facts) -> Probed:
    """Its state is stored only if a short prompt survives a save, a cut and a restore."""
    assert endpoint.slot_dir is not None
    if isinstance(endpoint, Attached):
        log.info(
            "llama-server does not reveal its RoPE settings or control vectors: repeat such flags in --llama-args",
            extra={"notice": True},
        )
    try:
        slots.remove_leftovers(endpoint.slot_dir)
        try:
            api = SlotApi(endpoint, in_memory=True, keeps_media=facts.projector is not None)
            sample, rows_digest = _try_out(api)
        except StoreError:
            # Under another account or in a container, it cannot follow the link to our memory.
            api = replace(api, in_memory=False)
            sample, rows_digest = _try_out(api)
        layout = sample.layout
        lends = layout.is_checkpointed and _lends_checkpoints(api)
        identity = _identity(endpoint, facts, layout, rows_digest)
    except Unreachable:
        raise
    except (StoreError, OSError) as error:
        log.warning("serving without the store: %s", error, extra={"notice": True})
        return without_cache(facts, str(error))
    geometry = Geometry(identity, layout.planes, label=facts.name, checkpointed=layout.is_checkpointed)
    return Probed(
        facts, geometry, SlotFiles(api, layout, lends), checkpoint_shapes=shapes_of(sample.checkpoint)
    )


def require_no_prompt_cache(endpoint: Endpoint) -> None:
    """llama-server does not report that cache, so it is asked for a prompt that has left its slot."""
    slots, ids = SlotApi(endpoint), endpoint.tokenize(_PROBE)
    slots.compute(0, ids, reuse=False)
    slots.compute(0, ids[::-1])
    if slots.compute(0, ids + ids):
        raise StoreError(
            "llama-server keeps earlier prompts, and would serve one user's to another; start it with --cache-ram 0"
        )


def without_cache(facts: Facts, why: str) -> Probed:
    return Probed(facts, Geometry("llama.cpp, without state", [Plane("none", ())]), None, why)


def _model_files(endpoint: Endpoint, facts: Facts) -> list[Path]:
    file = endpoint.model_file or Path(facts.model_path)
    split = re.fullmatch(r"(.*)-\d{5}(-of-\d{5}\.gguf)", file.name)
    return sorted(file.parent.glob(f"{glob.escape(split[1])}-*{split[2]}")) if split else [file]


class _Sample(NamedTuple):
    layout: Layout
    rows: State
    checkpoint: State

    def digest(self, length: int) -> str:
        arrays = [*(rows[:length] for rows in self.rows.values()), *self.checkpoint.values()]
        return xxhash.xxh3_64_hexdigest(b"".join(array.tobytes() for array in arrays))


def _try_out(slots: SlotApi) -> tuple[_Sample, str]:
    """The rows of a longer prompt are cut, and restored with the checkpoint of a shorter one, as a turn's would be."""
    ids = slots.endpoint.tokenize(_PROBE)
    whole, again, short = (_computed(slots, part) for part in (ids, ids, ids[:_CUT]))
    if short.layout != whole.layout:
        raise Unreadable("the form of llama-server's slot files depends on the prompt")
    joined = whole._replace(checkpoint=short.checkpoint)
    slots.restore(0, whole.layout, ids[:_CUT], joined.rows, joined.checkpoint)
    if _in_slot(slots, ids[:_CUT]).digest(_CUT) != joined.digest(_CUT):
        raise Unreadable("state does not come back from a slot as it went in")
    if slots.compute(0, ids) != _CUT:
        raise Unreadable("llama-server does not use a restored prefix")
    digest = whole.digest(len(ids))
    return whole, digest if digest == again.digest(len(ids)) else "varies"


def _lends_checkpoints(slots: SlotApi) -> bool:
    ids = slots.endpoint.tokenize(_PROBE)[: _CUT + OWN_CHECKPOINT_DISTANCE]
    slots.compute(0, ids, reuse=False)
    with slots.saved(0, 0) as found:
        if found is None or _CUT not in found.own_checkpoints:
            return False
        lent = _Sample(found.layout, copied(found.state(0)), copied(found.own_checkpoints[_CUT]))
        if lent.checkpoint.keys() != found.checkpoint.keys():  # A draft has state that this lacks.
            return False
    # It is compared before it is used, since a malformed one can make llama-server abort.
    if shapes_of(lent.checkpoint) != shapes_of(_computed(slots, ids[:_CUT]).checkpoint):
        return False
    slots.restore(0, lent.layout, ids[:_CUT], lent.rows, lent.checkpoint)
    return _in_slot(slots, ids[:_CUT]).digest(_CUT) == lent.digest(_CUT)


def _computed(slots: SlotApi, ids: list[int]) -> _Sample:
    slots.compute(0, ids, reuse=False)
    return _in_slot(slots, ids)


def _in_slot(slots: SlotApi, ids: list[int]) -> _Sample:
    with slots.saved(0, 0) as found:
        if found is None or found.token_list.tokens[: len(ids)] != ids:
            raise Unreadable("a saved slot lacks its prompt")
        return _Sample(found.layout, copied(found.state(0)), copied(found.checkpoint))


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
        "settings": flags.of_state(endpoint.flags),
    }
    if layout.keeps_media and facts.projector:
        fields["projector"] = caches.remembered_digest(facts.projector, remember=True)
    digests = " ".join(
        f"{name}={xxhash.xxh3_128_hexdigest(repr(value).encode())}" for name, value in fields.items()
    )
    return f"llama.cpp {digests} probe={rows_digest}"
