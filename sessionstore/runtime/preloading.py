"""Load a session's state into a slot before its next turn, so that a slow disk is read while the person types."""

from sessionstore.conversation.history import History
from sessionstore.conversation.prompts import Prompt
from sessionstore.conversation.settings import Settings
from sessionstore.runtime.backend import Backend
from sessionstore.runtime.requests import Request
from sessionstore.runtime.sampling import Sampling


def preload(backend: Backend, user: str, name: str) -> None:
    """It computes nothing, and does nothing unless a slot is free at once."""
    if (store := backend.store) is None:
        return
    erasures, session = store.erasures(), store.session(name, user=user)
    request = Request(sampling=Sampling(max_tokens=1), user=user, prompt=[0])
    request.cancel.set()  # A cancelled request does not queue.
    geometry = backend.render(request, History(), Settings(), session).geometry
    ids = [*session.tokens, 0]  # A restore leaves out the last token.
    if backend.caches and geometry == session.geometry and 1 < len(ids) < backend.context - 1:
        generation = backend.start(request, Prompt(ids, geometry), lambda event: None)
        with backend.slots.hold(generation, erasures) as slot:
            if slot:
                slot.restore(store, ids)
