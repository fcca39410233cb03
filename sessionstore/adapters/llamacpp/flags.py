"""llama-server's flags: which change its state, which a session remembers, and which clash with our own options."""

import itertools
import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from sessionstore.errors import BadOptions

_FLAG = re.compile("--?[a-z]")  # It tells a flag from its value, which may be a negative number.
# These flags change the rows, and the server does not report them. Its files show cache types, and its API adapters.
_STATE_FLAGS = r"--(rope|yarn|control-vector|override-kv|grp-attn|image-m)|-ga[nw]$"
_PROJECTOR_FLAGS = r"(--mmproj|-mm)$"
# With these too, they are all that a session needs to get its own model and state back.
_MODEL_FLAGS = _STATE_FLAGS + r"|--(lora|cache-type-[kv]$|chat-template|flash-attn$)|-(ct[kv]|fa)$"
_MODEL_FLAGS += rf"|{_PROJECTOR_FLAGS}|(-md|--model-draft|--spec-draft-model|--spec-type)$"
_MODEL = ("-m", "--model", "-mu", "--model-url", "-hf", "-hfr", "--hf-repo", "-dr", "--docker-repo")
_KV_TYPE = ("-ctk", "--cache-type-k", "-ctv", "--cache-type-v")
_SAME_AS = {"--context": ("-c", "--ctx-size"), "--threads": ("-t", "--threads"), "--kv-type": _KV_TYPE}
# What sessionstore passes for these would take their place.
_OVERRIDDEN = {
    _MODEL: "name the model with --model",
    ("--host", "--port"): "llama-server stays private, and `serve` has its own --host and --port",
    ("-n", "--predict", "--n-predict"): "each request sets its own limit, as --max-tokens does",
    ("--slot-save-path",): "the slot files go into the cache folder",
    ("--context-shift",): "shifted rows cannot be stored",
}
_ALWAYS_ZERO = ("-cram", "--cache-ram", "--cache-reuse")


def split(text: str | None) -> list[str]:
    try:
        return shlex.split(text or "")
    except ValueError as error:
        raise BadOptions(f"--llama-args: {error}") from None


def refuse_clashes(flags: list[str], options: Mapping[str, object]) -> None:
    """For a llama-server that sessionstore starts. `options` has our own, which are None unless they were given."""
    for flag, value in itertools.pairwise([*flags, ""]):
        for names, why in _OVERRIDDEN.items():
            if flag in names:
                raise BadOptions(f"--llama-args cannot have {flag}: {why}")
        if flag in _ALWAYS_ZERO and value != "0":
            raise BadOptions(f"{flag} in --llama-args must be 0, since the store decides what is reused")
        for option, names in _SAME_AS.items():
            if flag in names and options[option] is not None:
                raise BadOptions(f"{option} and {flag} in --llama-args set the same thing; give one of them")


def with_remembered(flags: list[str], remembered: list[str], *, has_kv_type: bool) -> list[str]:
    """A remembered flag stays unless it is given anew, so that one more flag does not cost a session its adapter."""
    anew = {_plain(flag) for flag in flags}.union(_KV_TYPE if has_kv_type else ())
    # They are filtered again, since an imported session may say anything.
    return _kept(of_model(remembered), lambda flag: _plain(flag) not in anew) + flags


def of_model(flags: Sequence[str]) -> list[str]:
    """What a session may remember. None of them holds a key, or makes llama-server write a file."""
    return _kept(flags, re.compile(_MODEL_FLAGS).match)


def of_state(flags: Sequence[str]) -> list[str]:
    return _kept(flags, re.compile(_STATE_FLAGS).match)


def projector(flags: Sequence[str]) -> Path | None:
    named = _kept(flags, re.compile(_PROJECTOR_FLAGS).match)
    return Path(named[-1]) if named and os.path.isfile(named[-1]) else None


def _kept(flags: Sequence[str], keeps: Callable[[str], object]) -> list[str]:
    """Those flags, with their values."""
    kept, is_kept = [], False
    for word in flags:
        if _FLAG.match(word):
            is_kept = bool(keeps(word))
        if is_kept:
            kept.append(word)
    return kept


def _plain(flag: str) -> str:
    """`--lora-scaled` names an adapter as `--lora` does."""
    return flag.removesuffix("-scaled")
