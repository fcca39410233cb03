"""The models that tests run: a real one, and tiny random ones of every family."""

import json
import random
import shutil
from pathlib import Path

import tokenizers

from sessionstore.conversation.messages import Message

REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY = Path(__file__).parents[1] / "fixtures" / "models"
FAMILIES = sorted(folder.name for folder in TINY.glob("*"))

VOCABULARY = 300
PROMPT = random.Random(0).choices(range(3, 290), k=75)
RECORDED_POSITIONS = [0, 59, 60, 61, 62, 74]

# Like Qwen3's: earlier replies lose their thinking, and an empty thought turns thinking off.
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{{ message.content.split('</think>')[-1] if message.role == 'assistant' else message.content }}<|im_end|>\n"
    "{% endfor %}<|im_start|>assistant\n{% if enable_thinking is false %}<think></think>{% endif %}"
)


def tiny_copy(name, folder, *, ends=True, **settings):
    """A copy that can chat, with a tokenizer of bytes and a few merges, and changed settings."""
    shutil.copytree(TINY / name, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | settings | ({} if ends else {"eos_token_id": None}))
    )
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    merges = [("h", "e"), ("l", "l"), ("he", "ll"), ("hell", "o")]
    words = [*special, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    words += [f"w{number}" for number in range(VOCABULARY - len(words) - 2)]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({word: id_ for id_, word in enumerate(words)}, merges)
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"chat_template": TEMPLATE, "eos_token": "<|im_end|>" if ends else None})
    )
    return folder


def prompt_ids(engine, messages):
    return engine.model.template.prompt([Message.from_json(message) for message in messages])[0]


def count_fed(engine):
    """A list that gets the number of tokens in each forward pass, less its drafts. No hit counter is trusted."""
    fed, forward = [], engine.model.forward

    def counting(chunks):
        fed.append(sum(len(chunk.tokens) - chunk.drafts for chunk in chunks))
        return forward(chunks)

    engine.model.forward = counting
    return fed


def script_reply(engine, tokens):
    """Make the model say these ids, whatever it is asked. Its state is still computed for real."""
    waiting, forward = list(tokens), engine.model.forward

    def scripted(chunks):
        logits = forward(chunks)
        rows = iter(logits)
        for chunk in chunks:
            drafts = [*chunk.tokens[len(chunk.tokens) - chunk.drafts :], None]
            for row, draft in zip([next(rows) for _ in range(chunk.logit_rows)], drafts, strict=False):
                if waiting:
                    row[token := waiting.pop(0)] = 1e4
                    if token != draft:
                        break
        return logits

    engine.model.forward = scripted


# The sizes that decide GLM-5.2's state, and enough else to make a config.
GLM_5_2 = json.loads((TINY / "glm" / "config.json").read_text()) | {
    "num_hidden_layers": 78,
    "num_attention_heads": 64,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "index_head_dim": 128,
}


def prose():
    """More than 8,200 tokens of real English, which every Python has."""
    from pydoc_data.topics import topics

    return " ".join(
        " ".join(topics[name].split()) for name in ("execmodel", "objects", "types", "exceptions")
    )
