"""A chat in a terminal or a pipe."""

import contextlib
import os
import re
import shlex
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

import typer

from sessionstore import InvalidInput, SessionConflict
from sessionstore.cli import output, text_input, why
from sessionstore.common.units import plural
from sessionstore.conversation import thinking
from sessionstore.conversation.events import Delta, Event, Prefill, ThinkingDelta
from sessionstore.conversation.history import History
from sessionstore.conversation.messages import Document, Message, Text
from sessionstore.errors import ContextFull, StaleSession
from sessionstore.runtime import forking, turn
from sessionstore.runtime.backend import Backend
from sessionstore.runtime.requests import Reply, Request, Result
from sessionstore.store.results import DEFAULT_USER

_LEAVE = ("/exit", "/quit", "/bye")
_HELP = ("/help", "/?")
_HELP_TEXT = (
    "/help shows this, and /exit or Ctrl-D leaves. Ctrl-C stops a reply and keeps it.",
    "Pasted lines make one message. To send a word that starts with a slash, put a second slash before it.",
    "`sessionstore chat --help` lists the options, and `sessionstore ls` your sessions.",
)
_SHORTEST_PREFILL_WITH_A_BAR = 256


def new_name() -> str:
    return f"chat-{time.strftime('%m%d')}-{os.urandom(2).hex()}"


class Dialogue:
    def __init__(
        self,
        backend: Backend,
        template: Request,
        documents: Sequence[Document],
        *,
        store_option: str | None,
        is_named: bool,
    ) -> None:
        """Each turn's request is the `template`, with a message and the conversation so far.

        The documents go with the first message.
        """
        assert template.session is not None
        self._backend, self._template, self._options = backend, template, template.session
        self._store_option, self._documents = store_option, documents
        self._history = history = turn.read_history(backend, template.user, template.session.name)
        self._known_name = history.name if is_named else None
        self._interactive = False

    def run(self, message: str | None) -> None:
        if self._documents:  # It is told before anything is typed, and before anything is carried over.
            history = self._history.changed(system=self._options.system)
            forking.require_room_alone(self._backend, self._request(message or ""), history)
        if message is not None:
            return self._turn(message)
        self._interactive = sys.stdin.isatty()
        if self._interactive:
            self._greet()
        for text in _typed_lines() if self._interactive else text_input.lines(sys.stdin.buffer):
            if text.lower() in _LEAVE:
                return
            if text.lower() in _HELP:
                for line in _HELP_TEXT:
                    output.note(line)
            elif self._interactive:
                self._typed_turn(text)
            elif text:
                self._turn(text)
        if self._documents and not self._interactive:
            raise InvalidInput("there is no message to go with --file; give one, such as a question")

    def _greet(self) -> None:
        history = self._history
        where = f"session {history.name}, {plural(len(history.messages), 'message')}"
        output.note(
            f"{self._backend.name}, {where if self._backend.store else 'not saving'}. /help says more."
        )

    def _typed_turn(self, text: str) -> None:
        try:
            if re.fullmatch(r"/[a-z]+", text, re.IGNORECASE):
                output.note(f"there is no command {text}; see /help")
            elif text:
                self._turn(text[1:] if re.fullmatch(r"//\S+", text) else text)
        except SessionConflict as error:
            output.note(f"this turn was not saved: {error}")
            self._history = turn.read_history(self._backend, self._template.user, self._history.name)
        except (ContextFull, InvalidInput) as error:
            output.note(str(error))

    def _turn(self, text: str) -> None:
        before = self._history.name
        try:
            reply = self._reply_to_latest(text)
        except ContextFull as error:
            self._history = self._ask_to_carry_over(text, error)
            reply = self._reply(text)
        result, self._history = reply.result, reply.history
        self._documents = () if reply.completion_tokens else self._documents
        if reply.history.name != before:
            cause = "it was changed elsewhere during this reply" if reply.was_moved else "the context is full"
            output.note(f"going on as {reply.history.name} since {cause}; {before} stays as it is")
        output.note(summary(result))
        if (fork := result.reuse.fork) and fork.cost:
            for line in why.quoted(fork):
                output.note(line)
        if result.warning:
            output.note(f"not all state was saved: {result.warning}")
        if result.prompt_tokens + reply.completion_tokens >= self._backend.context - 1:
            output.note("the reply filled the context")
        if reply.history.revision and reply.history.name not in (self._known_name, self._options.continue_as):
            self._known_name = reply.history.name
            output.note(f"resume with: {self._command()}")
        if result.finish_reason == "cancelled" and not self._interactive:
            raise typer.Exit(130)

    def _reply_to_latest(self, text: str) -> Reply:
        """Another board or process may have changed the session while this one waited for a message."""
        while True:
            try:
                return self._reply(text)
            except StaleSession:
                self._history = now = turn.read_history(
                    self._backend, self._template.user, self._history.name
                )
                output.note(
                    f"{now.name} was changed elsewhere, and now has {plural(len(now.messages), 'message')}"
                )

    def _request(self, text: str) -> Request:
        return replace(
            self._template,
            messages=[Message("user", (*self._documents, Text(text)))],
            session=replace(self._options, name=self._history.name, history=self._history),
            cancel=threading.Event(),
            arrived=time.perf_counter(),
        )

    def _reply(self, text: str) -> Reply:
        request, bar, is_thinking = self._request(text), output.ProgressBar("reading the prompt"), False

        def show(event: Event) -> None:
            nonlocal is_thinking
            if isinstance(event, Prefill) and event.total - event.cached > _SHORTEST_PREFILL_WITH_A_BAR:
                bar.update(event.processed - event.cached, event.total - event.cached)
            elif isinstance(event, Delta):
                bar.close()
                marker = ""
                if is_thinking != isinstance(event, ThinkingDelta):
                    is_thinking = not is_thinking
                    marker = f"{thinking.OPEN}\n" if is_thinking else f"{thinking.CLOSE}\n\n"
                try:
                    print(marker + output.safe(event.text), end="", flush=True)
                except BrokenPipeError:  # Nobody is reading. The turn so far is kept.
                    request.cancel.set()

        with _on_interrupt(request.cancel), contextlib.closing(bar):
            reply = turn.run(self._backend, request, show)
        print(flush=True)
        return reply

    def _ask_to_carry_over(self, text: str, error: ContextFull) -> History:
        successor = forking.carry_over(
            self._backend, self._request(text), self._history.changed(system=self._options.system), new_name()
        )
        advice = "go on in a new session, with the system prompt and the latest turns"
        if not self._interactive:
            raise ContextFull(f"{error}; to {advice}, add --continue-as NAME")
        output.note(str(error))
        if not typer.confirm(advice.capitalize() + "?", default=True, err=True):
            raise ContextFull("the message was not sent")
        return successor

    def _command(self) -> str:
        words = ["sessionstore", "chat", "--session", self._history.name]
        words += ["--user", self._template.user] if self._template.user != DEFAULT_USER else []
        return shlex.join(words + (["--store", self._store_option] if self._store_option else []))


def summary(result: Result) -> str:
    reuse = result.reuse
    if reuse.source == "none":
        line = f"computed {plural(result.computed_tokens, 'token')}"
    else:
        how = f"resumed {plural(reuse.tokens, 'token')} from {reuse.source}"
        took = f" in {reuse.seconds * 1000:.0f} ms" if reuse.was_loaded else ""
        line = f"{how}{took}, computed {result.computed_tokens:,}"
    if reuse.source == "none" or reuse.evicted_tokens or reuse.reason not in ("complete", "not_stored"):
        line += f" ({reuse.detail})"
    return f"{line}; stopped" if result.finish_reason == "cancelled" else line


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline

        readline.parse_and_bind("set enable-bracketed-paste on")  # Pasted lines then make one message.
    while True:
        try:
            if not sys.stdout.isatty():
                print("> ", end="", file=sys.stderr, flush=True)
            text = input("\n> " if sys.stdout.isatty() else "")
        except (EOFError, KeyboardInterrupt):
            return print(file=sys.stderr)
        yield text.strip()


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
