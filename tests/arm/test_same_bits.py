"""An ARM board computes what this machine does. Emulation shows that, and nothing about speed."""

from sessionstore.engine import Engine
from tests.support import bits
from tests.support.models import PROMPT, TINY

RESUME = """
import sys
from sessionstore import Store
from sessionstore.engine import Engine
from tests.support.models import PROMPT, TINY
store = Store(sys.argv[1])
if sys.argv[2:]:
    store.remote.connect(*sys.argv[2:])
    store.remote.sync()
engine = Engine.load(TINY / "qwen3.5", store=store, weights="int4", kv_type="int8")
result = engine.generate(PROMPT, max_tokens=0)
answer = result.cached_tokens, result.reuse.source, result.prompt_logits.tolist()
"""


def test_dot_products_are_used_where_the_cpu_has_them(board):
    assert board.target.has("dotprod") == (board.cpu == "cortex-a76")


def test_every_family_gives_the_same_bits(board):
    assert board.run("from tests.support import bits; answer = bits.digests(70)") == bits.digests(70)


def test_a_store_that_was_written_here_resumes_there_and_through_a_remote(board, store, tmp_path):
    engine = Engine.load(TINY / "qwen3.5", store=store, weights="int4", kv_type="int8")
    engine.generate(PROMPT[:60], max_tokens=0)
    cold = engine.generate(PROMPT, max_tokens=0, user="cold")
    remote = (tmp_path / "remote").as_uri(), tmp_path / "key"
    store.remote.connect(*remote)
    store.remote.sync()
    assert board.run(RESUME, tmp_path / "empty", *remote) == [60, "remote", cold.prompt_logits.tolist()]
    assert board.run(RESUME, store.path) == [60, "disk", cold.prompt_logits.tolist()]
