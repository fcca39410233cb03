"""A chat in a terminal or a pipe."""

import contextlib
import dataclasses
import os
import shlex
import signal
import sys
import threading
import time
from collections.abc import Iterator

import typer

from sessionstore import InvalidInput, SessionConflict
from sessionstore.cli import output
from sessionstore.common.units import plural
from sessionstore.engine import Chat, ContextFull, Result, Sampling, Watcher
from sessionstore.engine.generation import PREFILL_CHUNK
from sessionstore.results import DEFAULT_USER
from sessionstore.transcript import MAX_MESSAGE_BYTES

_LEAVE = ("/exit", "/quit", "/bye")


def new_name() -> str:
    return f"chat-{time.strftime('%m%d')}-{os.urandom(2).hex()}"


class Dialogue:
    def __init__(
        self, chat: Chat, sampling: Sampling, store: str | None, continue_as: str | None, *, is_named: bool
    ) -> None:
        self._chat = chat
        self._sampling = dataclasses.asdict(sampling)
        self._store = store
        self._continue_as = continue_as
        self._name_is_known = is_named or chat.engine.store is None
        self._interactive = False

    def run(self, message: str | None) -> None:
        if message is not None:
            self._turn(decoded(sys.stdin.buffer.read(MAX_MESSAGE_BYTES + 1)) if message == "-" else message)
        elif sys.stdin.isatty():
            self._converse()
        else:
            while line := sys.stdin.buffer.readline(MAX_MESSAGE_BYTES + 1):
                if text := decoded(line):
                    self._turn(text)

    def _converse(self) -> None:
        self._interactive = True
        with contextlib.suppress(ImportError):
            import readline

            readline.parse_and_bind("set enable-bracketed-paste on")  # pasted lines make one message
        chat = self._chat
        where = (
            f"session {chat.session}, {plural(len(chat.messages), 'message')}"
            if chat.engine.store
            else "not saving"
        )
        output.note(f"{chat.geometry.label}, {where}. Ctrl-C stops a reply, Ctrl-D leaves.")
        while (text := _ask()) is not None:
            try:
                if text:
                    self._turn(text)
            except SessionConflict as error:
                output.note(f"this turn was not saved: {error}")
                self._chat.reload()
            except (ContextFull, InvalidInput) as error:
                output.note(str(error))

    def _turn(self, text: str) -> None:
        try:
            result = self._reply(text)
        except ContextFull as error:
            self._chat = self._successor(text, error)
            result = self._reply(text)
        output.note(summary(result))
        if result.warning:
            output.note(f"not all state was saved: {result.warning}")
        if (
            result.finish_reason == "length"
            and result.prompt_tokens + len(result.tokens) >= self._chat.engine.context
        ):
            output.note("the reply filled the context")
        if result.tokens and not self._name_is_known:
            self._name_is_known = True
            output.note(f"resume with: {self._command()}")
        if result.finish_reason == "cancelled" and not self._interactive:
            raise typer.Exit(130)

    def _reply(self, text: str) -> Result:
        cancel, bar = threading.Event(), output.ProgressBar("reading the prompt")

        def show_prefill(done: int, total: int) -> None:
            if total > PREFILL_CHUNK:
                bar.update(done, total)

        def show(piece: str) -> None:
            bar.close()
            try:
                print(output.safe(piece), end="", flush=True)
            except BrokenPipeError:  # nobody is reading; keep the turn so far
                cancel.set()

        watcher = Watcher(on_text=show, on_prefill=show_prefill, cancel=cancel)
        with _on_interrupt(cancel), contextlib.closing(bar):
            result = self._chat.say(text, watcher=watcher, **self._sampling)
        print(flush=True)
        return result

    def _successor(self, text: str, error: ContextFull) -> Chat:
        old, name = self._chat, self._continue_as or new_name()
        successor = old.carry_over(name, text, **self._sampling)
        if not self._continue_as:
            advice = "go on in a new session, with the system prompt and the latest turns"
            if not self._interactive:
                raise ContextFull(f"{error}; to {advice}, add --continue-as NAME")
            output.note(str(error))
            if not typer.confirm(advice.capitalize() + "?", default=True, err=True):
                raise ContextFull("the message was not sent")
        self._continue_as, self._name_is_known = None, old.engine.store is None
        output.note(
            f"going on as {name} with {plural(len(successor.messages), 'message')}; {old.session} stays as it is"
        )
        return successor

    def _command(self) -> str:
        words = ["sessionstore", "chat", "--session", self._chat.session]
        words += ["--user", self._chat.user] if self._chat.user != DEFAULT_USER else []
        return shlex.join(words + (["--store", str(self._store)] if self._store else []))


def summary(result: Result) -> str:
    reuse = result.reuse
    if reuse.source == "none":
        line = f"computed {plural(result.computed_tokens, 'token')}"
    else:
        how = f"resumed {plural(reuse.tokens, 'token')} from {reuse.source}"
        took = f" in {reuse.seconds * 1000:.0f} ms" if reuse.source == "disk" else ""
        line = f"{how}{took}, computed {result.computed_tokens:,}"
    if reuse.source == "none" or reuse.reason not in ("complete", "not_stored"):
        line += f" ({reuse.detail})"
    return line + "; stopped" * (result.finish_reason == "cancelled")


def _ask() -> str | None:
    """None when the user leaves."""
    try:
        if not sys.stdout.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        text = input("\n> " if sys.stdout.isatty() else "").strip()
    except (EOFError, KeyboardInterrupt):
        print(file=sys.stderr)
        return None
    return None if text.lower() in _LEAVE else text


def decoded(data: bytes) -> str:
    if len(data) > MAX_MESSAGE_BYTES:
        raise InvalidInput(f"the message is longer than the limit of {MAX_MESSAGE_BYTES:,} bytes")
    try:
        text = data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidInput(
            f"the input is not {error.encoding.upper()} text at byte {error.start:,}"
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n").strip()


@contextlib.contextmanager
def _on_interrupt(cancel: threading.Event) -> Iterator[None]:
    """The first Ctrl-C ends the reply and lets it be saved; a second one leaves at once."""

    def interrupt(*_: object) -> None:
        if cancel.is_set():
            raise KeyboardInterrupt
        cancel.set()

    previous = signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
