"""Fit `--llama-args` together with our own options, and with the flags that a session remembers."""

import itertools
import shlex
from collections.abc import Mapping

import typer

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
        raise typer.BadParameter(f"--llama-args: {error}") from None


def refuse_clashes(flags: list[str], options: Mapping[str, object]) -> None:
    """For a llama-server that sessionstore starts. `options` has our own, which are None unless they were given."""
    for flag, value in itertools.pairwise([*flags, ""]):
        for names, why in _OVERRIDDEN.items():
            if flag in names:
                raise typer.BadParameter(f"--llama-args cannot have {flag}: {why}")
        if flag in _ALWAYS_ZERO and value != "0":
            raise typer.BadParameter(
                f"{flag} in --llama-args must be 0, since the store decides what is reused"
            )
        for option, names in _SAME_AS.items():
            if flag in names and options[option] is not None:
                raise typer.BadParameter(
                    f"{option} and {flag} in --llama-args set the same thing; give one of them"
                )


def with_remembered(flags: list[str], remembered: list[str], *, has_kv_type: bool) -> list[str]:
    """A remembered flag stays unless it is given anew, so that one more flag does not cost a session its adapter."""
    from sessionstore.adapters.llamacpp.probing import FLAG, model_flags

    anew = {_plain(flag) for flag in flags}.union(_KV_TYPE if has_kv_type else ())
    kept, is_kept = [], False
    for word in model_flags(
        remembered
    ):  # They are filtered again, since an imported session may say anything.
        if FLAG.match(word):
            is_kept = _plain(word) not in anew
        if is_kept:
            kept.append(word)
    return kept + flags


def _plain(flag: str) -> str:
    """`--lora-scaled` names an adapter as `--lora` does."""
    return flag.removesuffix("-scaled")
