"""Token ids against llama.cpp's, for the vocabularies that come with its source. They need `llama-tokenize`."""

import itertools
import json
import random
import struct
import subprocess
from pathlib import Path

import pytest

from sessionstore.engine.sources.gguf.source import Gguf
from sessionstore.engine.sources.gguf.vocabulary import SPLITTINGS
from tests.support import llama_tools
from tests.support.models import prose

PIECES = [
    *[
        "Hello",
        "HELLO",
        "hello",
        "McDonald's",
        "I'M",
        "we'Re",
        "they'll",
        "’tis",
        "naïve",
        "café",
        "é",
        "ǅ",
        "İstanbul",
        "straße",
        "ǈ",
    ],
    *["Привет,", "мир!", "Καλημέρα", "שלום", "مرحبًا", "नमस्ते", "สวัสดี", "ქართული", "Tiếng", "Việt"],
    *[
        "你好，世界。",
        "こんにちはカタカナ",
        "안녕하세요",
        "ｆｕｌｌ！",
        "𠀀",
        "👩\u200d👩\u200d👧",
        "🇮🇹",
        "❤️",
        "½",
        "²",
        "٣٤٥",
        "Ⅻ",
    ],
    *[
        r"1",
        r"12",
        r"1234567",
        r"3.14",
        r"0x1F",
        r"$9.99",
        r"a/b",
        r"//",
        r"/*",
        r"*/",
        r"=>",
        r"!=",
        r"<b>",
        r"</s>",
        r"<s>",
        r"x_y",
        r"[0]",
        r"{}",
        r"\n",
        r"`code`",
        r"###",
        r"...",
        r"----",
        r"▁",
    ],
    *[
        " ",
        " ",
        "  ",
        "    ",
        " " * 17,
        " " * 40,
        "\t",
        "\t\t",
        "\n",
        "\n\n",
        "\n" * 35,
        "\r\n",
        "\r",
        " \n ",
    ],
    *["\u00a0", "\u2003", "\u3000", "\u200b", "\ufeff", "\u2028", "\x0b", "\x0c", "\x7f", "\x85"],
    *["<|im_start|>", "<|endoftext|>", "<|eot_id|>", "<bos>", "<unk>", "<|tool_call>"],
]
TEXTS = [
    " " + "".join(random.Random(0).choices(PIECES, k=20_000)) + "  \n",
    prose()[:20_000] + Path(json.decoder.__file__).read_text() + "\n".join(PIECES),
]
VOCABULARIES = [
    "llama-spm",
    "gemma-4",
    "llama-bpe",
    "qwen2",
    "gpt-2",
    "deepseek-coder",
    "deepseek-llm",
    "starcoder",
]
# One name for each rule.
RULES = list({splitting: name for name, splitting in SPLITTINGS.items()}.values())


def compare(name, folder, rule=None):
    path = llama_tools.source() / "models" / f"ggml-vocab-{name}.gguf"
    if rule:  # The file has no tensors, so nothing depends on where its header ends.
        own, other = (b"ggml.pre" + struct.pack("<IQ", 8, len(each)) + each.encode() for each in (name, rule))
        assert own in path.read_bytes()
        (folder / "other.gguf").write_bytes(path.read_bytes().replace(own, other))
        path = folder / "other.gguf"
    tokenizer = Gguf(path).tokenizer
    for text in ["".join(TEXTS)] if rule else TEXTS:
        (folder / "text").write_bytes(text.encode())
        command = ["llama-tokenize", "-m", path, "-f", folder / "text", "--ids", "--no-escape"]
        theirs = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
        ours = tokenizer.encode(text, add_special_tokens=True)
        pairs = itertools.zip_longest(ours, theirs)
        at = next((at for at, (our, their) in enumerate(pairs) if our != their), None)
        assert at is None, [
            [tokenizer.decode([id_]) for id_ in ids[max(0, at - 3) : at + 5]] for ids in (ours, theirs)
        ]
    return tokenizer


@pytest.mark.parametrize("name", VOCABULARIES)
def test_ids_equal_those_of_llama_cpp_and_spell_the_text_again(name, tmp_path):
    tokenizer, text = compare(name, tmp_path), prose()[:2000] + " 你好  👩‍👩‍👧\n\n\tПривет"
    assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize("rule", RULES)
def test_each_splitting_rule_cuts_as_llama_cpp_does(rule, tmp_path):
    compare("llama-bpe", tmp_path, rule)
