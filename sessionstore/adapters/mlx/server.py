"""mlx-lm's own server, with the store behind its prompt cache."""

import logging
import sys
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
from mlx_lm import server
from mlx_lm.models.cache import ArraysCache, LRUPromptCache, make_prompt_cache

from sessionstore import Store, StoreError
from sessionstore.adapters.mlx import transfer
from sessionstore.adapters.mlx.identity import identity_of
from sessionstore.adapters.mlx.transfer import Quantising
from sessionstore.errors import BadOptions

log = logging.getLogger(__name__)


class StoredPromptCache(LRUPromptCache):  # type: ignore[misc]
    """Memory is asked first. Whatever the store cannot take, or fails at, is served from memory alone."""

    def __init__(self, size: int, provider: Any, store: Store, user: str) -> None:
        super().__init__(size)
        self._provider, self._store, self._user = provider, store, user
        self._quantising = Quantising.among(vars(provider.cli_args))
        self._identity = self._last_warning = ""

    def fetch_nearest_cache(self, key: Any, tokens: list[int]) -> tuple[Any, list[int]]:
        model = self._provider.model
        # The key has only paths, whose files may be others by the time that a model is loaded again.
        self._identity = identity_of(model)
        cache, rest = super().fetch_nearest_cache((key, self._identity), tokens[:-1])
        held = len(tokens) - 1 - len(rest)
        try:
            if self._can_store(tokens):
                loaded, quantising = make_prompt_cache(model), self._quantising
                length = transfer.restore_ids(
                    model, self._identity, tokens, loaded, self._store, self._user, quantising, beyond=held
                ).length
                cache, held = (loaded, length) if length else (cache, held)
        except StoreError as error:
            self._warn(str(error))
        return cache, tokens[held:]

    def insert_cache(self, key: Any, tokens: list[int], prompt_cache: list[Any], **options: Any) -> None:
        super().insert_cache((key, self._identity), tokens, prompt_cache, **options)
        try:
            if self._can_store(tokens):
                model, store, user = self._provider.model, self._store, self._user
                offered = transfer.offer_of(
                    model, self._identity, tokens, prompt_cache, store, user, self._quantising, {}
                )
                # This thread makes the tokens of every reply.
                store.save_in_background(**offered, user=user)
        except StoreError as error:
            self._warn(str(error))

    def _can_store(self, tokens: list[int]) -> bool:
        """The server gives a picture negative ids."""
        if self._provider.draft_model is not None or min(tokens, default=-1) < 0:
            self._warn("the state of a draft model, or of a prompt with a picture, is kept only in memory")
            return False
        return True

    def _warn(self, text: str) -> None:
        if text != self._last_warning:
            log.warning("%s", text)
        self._last_warning = text


class _Generator(server.ResponseGenerator):  # type: ignore[misc]
    def _run_generate(self) -> None:
        super()._run_generate()
        mx.clear_streams()  # MLX needs this at a thread's end, or the process may abort as it exits.


def _is_recurrent(layer: Any) -> bool:
    return isinstance(layer, ArraysCache) or any(map(_is_recurrent, getattr(layer, "caches", ())))


def serve(store: Store, user: str, arguments: Sequence[str]) -> None:
    """mlx-lm's `main` takes neither arguments nor a cache, so it is given them through its module."""
    run, batching = server.run, server.BatchGenerator

    def batching_unpadded(model: Any, **options: Any) -> Any:
        """Prompts of a batch are padded, and some recurrent layers take the padding into their state."""
        is_recurrent = any(map(_is_recurrent, make_prompt_cache(model)))
        return batching(model, **options | ({"prefill_batch_size": 1} if is_recurrent else {}))

    def run_with_store(host: str, port: int, provider: Any) -> None:
        if provider.is_distributed:
            raise BadOptions("a model that is spread over several machines is not supported with the store")
        server.LRUPromptCache = lambda size: StoredPromptCache(size, provider, store, user)
        run(host, port, provider)

    server.run, server.BatchGenerator, server.ResponseGenerator = (
        run_with_store,
        batching_unpadded,
        _Generator,
    )
    sys.argv = ["sessionstore mlx-server", *arguments]
    server.main()
