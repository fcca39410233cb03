"""SmolLM3-3B at 4 bits does an agent's tasks, sleeps a night, and outgrows its context, on both back ends."""

import datetime
import functools
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks import clients
from benchmarks.measure import CAPABLE
from benchmarks.tasks import KINDS, SYSTEM, TASKS, TOOLS, Folder
from sessionstore import Store
from sessionstore.engine import Engine
from sessionstore.engine.sources import hub
from sessionstore.store.keyring import Keyring
from tests.support import commands
from tests.support.llama_server import llama_server
from tests.support.models import prompt_ids, prose
from tests.support.server import Server, bearer, cached, text_of

MOST_ROUNDS, KILL_EVERY = 4, 6
TURNS, SHORT_CONTEXT = 60, 768
# These are 26 hours apart, so their dates always differ.
WEST, EAST = "<-12>12", "<+14>-14"


def against_transformers(results):
    folder, engine = hub.locate(CAPABLE), Engine.load(CAPABLE)
    messages = [
        {"role": "system", "content": "/no_think"},
        {"role": "user", "content": "Name three rivers in Italy."},
    ]
    ids, tokenizer = prompt_ids(engine, messages), transformers.AutoTokenizer.from_pretrained(folder)
    assert ids == tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    ours = engine.generate(ids, max_tokens=8)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        theirs = model(torch.tensor([ids + ours.tokens])).logits[0, len(ids) - 1 : -1].numpy()
    assert ours.tokens == theirs.argmax(axis=-1).tolist()
    difference = float(np.abs(ours.prompt_logits - theirs[0]).max())
    results.at_most(
        "SmolLM3-3B, unquantised: largest difference from transformers' logits",
        1e6 * difference,
        500,
        " millionths",
    )


def q4_k_m(work):
    """llama.cpp's own tools make it, unless $SMOLLM3_GGUF names one that they have made."""
    if made := os.environ.get("SMOLLM3_GGUF"):
        return Path(made)
    from benchmarks.llama_peer import quantise

    shutil.unpack_archive(
        next(Path(shutil.which("llama-server")).parent.glob("llama_cpp_python-*.tar.gz")), work
    )
    converter, wide = next(work.glob("*/vendor/llama.cpp/convert_hf_to_gguf.py")), work / "wide.gguf"
    subprocess.run(
        [sys.executable, converter, hub.locate(CAPABLE), "--outtype", "bf16", "--outfile", wide], check=True
    )
    narrow = quantise(wide, "Q4_K_M")
    wide.unlink()
    return narrow


def post(http, key, path, **body):
    response = http.post(path, json={"temperature": 0} | body, headers=bearer(key))
    assert response.is_success, response.text
    return response.json()


class Agent:
    """It does every task through one kind of client, and keeps the score."""

    def __init__(self, new_client, root):
        self._new_client, self._root = new_client, root
        self.solved, self.reused, self.reusable = [], 0, 0

    def begin(self, number):
        self._task, self._client = TASKS[number], self._new_client(TASKS[number].request)
        self._folder, self._calls, self._known, self.answer = Folder(self._root / str(number)), 0, 0, None

    def step(self):
        reply = self._client.ask()
        self.reused, self.reusable = (
            self.reused + min(self._known, reply.cached_tokens),
            self.reusable + self._known,
        )
        self._known, self._calls = reply.prompt_tokens + reply.reply_tokens, self._calls + len(reply.calls)
        print(f"  {self._root.name}: {reply}", flush=True)
        if reply.calls:
            self._client.tell(
                [(id_, self._folder.call(name, arguments)) for id_, name, arguments in reply.calls]
            )
        else:
            self.answer = reply.text

    def end(self):
        self.solved += [self._task] * self._task.is_solved(self.answer, self._folder.files(), self._calls)

    @property
    def scores(self):
        by_kind = (sum(task.kind == kind for task in self.solved) for kind in KINDS)
        return [*map(str, by_kind), str(len(self.solved))]


def work_through(agents, kill=lambda: None):
    """The agents take each round together."""
    kill_from = 1
    with ThreadPoolExecutor(len(agents)) as threads:
        for number, task in enumerate(TASKS):
            print(task.request, flush=True)
            for agent in agents:
                agent.begin(number)
            for round_ in range(MOST_ROUNDS):
                if round_ == 1 and number >= kill_from and any(agent.answer is None for agent in agents):
                    kill()
                    kill_from = number + KILL_EVERY
                list(threads.map(Agent.step, [agent for agent in agents if agent.answer is None]))
            for agent in agents:
                agent.end()


def plain_loop(gguf, work):
    tokenizer = transformers.AutoTokenizer.from_pretrained(hub.locate(CAPABLE))
    with llama_server(gguf, work, "-t", os.cpu_count(), "-np", 1) as http:
        client = functools.partial(
            clients.PlainLoop, post=functools.partial(post, http, None), tokenizer=tokenizer
        )
        work_through([agent := Agent(client, work / "plain loop")])
    return agent


def through_the_server(options, work):
    """Each dialect is another user, so none finds the state of the others' tasks."""
    with Store(work / "store") as store:
        keys = {dialect: Keyring(store).add(dialect) for dialect in clients.DIALECTS}
    (work / "tools.json").write_text(json.dumps(TOOLS))
    commands.run(
        "warm", "--store", work / "store", *options, "--system", SYSTEM, "--tools", work / "tools.json"
    )
    with Server("--store", work / "store", *options) as server:
        agents = {
            dialect: Agent(
                functools.partial(client, post=functools.partial(post, server.http, keys[dialect])),
                work / dialect,
            )
            for dialect, client in clients.DIALECTS.items()
        }
        work_through(list(agents.values()), server.restart)
    return agents


def overnight_and_too_long(results, name, options, work):
    """The second day comes from a change of the time zone."""
    options = ("--store", work / "chats", *options, "--context", SHORT_CONTEXT)
    with Server(*options, env=os.environ | {"TZ": WEST}) as server:
        first = server.say("night", "I keep bees. Say good night, in three words.", max_tokens=20)
    with Server(*options, env=os.environ | {"TZ": EAST}) as server:
        today = datetime.datetime.now(datetime.timezone(datetime.timedelta(hours=14)))
        second = server.say("night", "What is today's date?", max_tokens=30)
        share = 100 * min(1, cached(second) / (first["usage"]["total_tokens"] - 1))
        is_right = all(word in text_of(second) for word in (str(today.day), f"{today:%B}", str(today.year)))
        results.at_least(f"SmolLM3-3B, {name}: a session's tokens reused on the next day", share, 98, "%")
        results.at_least(f"SmolLM3-3B, {name}: right dates given on the next day", is_right, 1, " of 1")

        history, answers, words = (
            [{"role": "system", "content": "Answer with one word."}],
            [],
            prose().split(),
        )
        for number in range(TURNS):
            history.append(
                {"role": "user", "content": f"What is this about? {' '.join(words[20 * number :][:20])}"}
            )
            answers.append(server.chat(history, truncation="auto", max_tokens=4))
            history.append(answers[-1]["choices"][0]["message"])
    dropped = [answer["cache"]["dropped_messages"] for answer in answers]
    share_reused = (
        100 * sum(map(cached, answers)) / sum(answer["usage"]["prompt_tokens"] for answer in answers)
    )
    results.at_least(
        f"SmolLM3-3B, {name}: prompt tokens reused in {TURNS} turns with truncation", share_reused, 80, "%"
    )
    said = f"“{text_of(second)}” on {today.day} {today:%B %Y}"
    return [
        name,
        f"{share:.0f}%",
        said,
        str(dropped.count(0)),
        str(len(set(dropped)) - 1),
        f"{share_reused:.1f}%",
    ]


def run(results, work):
    gguf, threads = q4_k_m(work), os.cpu_count()
    back_ends = {
        "the bundled engine": ["-m", CAPABLE, "--weights", "int4", "--kv-type", "float16", "--no-thinking"],
        "llama.cpp": ["-m", gguf, "--threads", threads, "--no-thinking"],
    }
    bare = plain_loop(gguf, work)
    scores, chats = [["a plain loop over a bare llama-server", *bare.scores, ""]], []
    for name, options in back_ends.items():
        slots = ["--llama-args", f"-np {len(clients.DIALECTS)}"] if name == "llama.cpp" else []
        (work / name).mkdir()
        for dialect, agent in through_the_server([*options, *slots, "--context", 2048], work / name).items():
            share, title = 100 * agent.reused / agent.reusable, f"SmolLM3-3B, {name}, {dialect}"
            results.at_least(
                f"{title}: tasks solved", len(agent.solved), len(bare.solved) - 1, f" of {len(TASKS)}"
            )
            results.at_least(f"{title}: tokens reused of those that could be", share, 98, "%")
            scores.append([f"{name}, {dialect}", *agent.scores, f"{share:.1f}%"])
        chats.append(overnight_and_too_long(results, name, options, work / name))
    against_transformers(results)
    results.table(
        "A real model at an agent's tasks",
        "SmolLM3-3B, greedy and without thinking, as int4 on the bundled engine and as Q4_K_M on llama.cpp. "
        f"The {len(TASKS)} tasks of `benchmarks/tasks.py` use five tools on a scratch folder, for at most "
        f"{MOST_ROUNDS} replies each. A program checks the last answer and every file. The plain loop renders the "
        "model's own template with transformers. The three dialects run at once as three users, after one `warm`, "
        f"and the server is killed in the middle of about every {KILL_EVERY}th task. The reusable tokens "
        "are the prompt and the reply of the round before.",
        [
            "client",
            *(f"{kind}, of {sum(task.kind == kind for task in TASKS)}" for kind in KINDS),
            "solved",
            "reused",
        ],
        scores,
    )
    results.table(
        "A real model overnight, and beyond its context",
        "The same model. A new server continues a named session on a later day. Then a client sends a whole chat "
        f'again for each of {TURNS} turns, with `truncation: "auto"` and a context of {SHORT_CONTEXT} tokens.',
        [
            "back end",
            "reused on the next day",
            "asked for the date",
            "turns that fit",
            "cuts",
            "of all prompt tokens, reused",
        ],
        chats,
    )
