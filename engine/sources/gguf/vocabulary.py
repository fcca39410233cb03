"""A GGUF file's tokenizer, which gives the ids that llama.cpp gives."""

import enum
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers, processors

from sessionstore.engine.sources.config import Config
from sessionstore.engine.text.tokenizer import Tokenizer
from sessionstore.errors import ModelError

_SPACE = "▁"
_TEMPLATE = "tokenizer.chat_template"
_LONGEST_PIECE = 256
_NAMED = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
# A file names at most three end tokens, and often not the one that ends a turn.
_USUAL_ENDS = frozenset(
    [
        "<|im_end|>",
        "<|eot_id|>",
        "<|eom_id|>",
        "<|end|>",
        "<|endoftext|>",
        "<|end_of_text|>",
        "<end_of_turn>",
        "<eos>",
        "<turn|>",
        "<|tool_response>",
        "<|EOT|>",
        "<|fim_pad|>",
        "<|repo_name|>",
        "<|file_sep|>",
        "<｜end▁of▁sentence｜>",
    ]
)


class Kind(enum.IntEnum):
    NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = range(1, 6)


class Splitting(NamedTuple):
    """How a byte-level tokenizer cuts text into words. The file gives only a name for it."""

    patterns: tuple[str, ...]
    """Each cuts the pieces that the one before it left."""
    keeps_known_words: bool = False
    """Whether a word that is a token stays whole, whatever the merges would make of it."""
    adds_bos: bool = False


_ENDINGS = "'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_GPT2 = r"'(?:[stmd]|[rv]e|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_UPPER, _LOWER = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
_CASED = f"{_LEAD}(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)"


def _words(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_ENDINGS}|{_LEAD}[{letters}]+|\p{{N}}{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_BLANKS}"


def _cased_words(digits: str, endings: str = "") -> str:
    return rf"{_CASED}{endings}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"


_CJK = r"[\u0800-\u9fa5\uac00-\ud7ff&&\S]+"
# DeepSeek's list of the letters that have cases leaves these out.
_UNLISTED = (
    r"\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\ua7fa\uab30-\uab68"
    r"\x{10570}-\x{105bc}\x{10d50}-\x{10d85}\x{16e40}-\x{1df2a}"
)
_CASED_LETTERS = rf"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[^{_UNLISTED}]]+"
_DEEPSEEK3 = (
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _BLANKS
)
_BY_NAMES = {
    "gpt-2 olmo mpt gigachat": Splitting((_GPT2,)),
    "smollm starcoder refact": Splitting((r"\p{N}", _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 lfm2": Splitting((_words("{1,3}"),), True, True),
    "smaug-bpe dbrx": Splitting((_words("{1,3}"),)),
    "glm4 glm5": Splitting((_words("{1,3}"),), True),
    "minicpm5": Splitting((r"\p{N}{1,3}", _words("+")), True),
    "qwen2 deepseek-r1-qwen": Splitting((_words(""),)),
    "qwen35": Splitting((_words("", r"\p{L}\p{M}"),)),
    "tekken pixtral": Splitting((_cased_words(""),), True, True),
    "gpt-4o": Splitting((_cased_words("{1,3}", f"(?:{_ENDINGS})?"),)),
    "deepseek-coder": Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}")),
    "deepseek-llm": Splitting(
        (r"[\r\n]", _CASED_LETTERS, r"\s?[!-/:-~！-／：-～‘-‟、。]+", r"\s+\z", _CJK, r"\p{N}+")
    ),
    "deepseek-v3": Splitting((r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u30ff]+", _DEEPSEEK3)),
}
SPLITTINGS = {name: splitting for names, splitting in _BY_NAMES.items() for name in names.split()}


class Vocabulary:
    def __init__(self, keys: Mapping[str, Any]) -> None:
        prefix = "tokenizer.ggml."
        own = {key.removeprefix(prefix): value for key, value in keys.items() if key.startswith(prefix)}
        self._keys, self._settings = keys, Config(own, prefix=prefix)
        for key in ("remove_extra_whitespaces", "normalizer.lowercase", "normalizer.strip_accents"):
            self._settings.choice(key, False)
        self._model = self._settings.choice("model", "gpt2", "llama", "gemma4")
        self._splitting = Splitting((), adds_bos=True)
        if self._model == "gpt2":
            name = self._settings.get("pre", "default")
            if not isinstance(name, str) or name not in SPLITTINGS:
                raise ModelError(f"the tokenizer's splitting rule {name!r:.40} is not supported")
            self._splitting = SPLITTINGS[name]
        self._tokens = [token or f"[EMPTY_{id_}]" for id_, token in enumerate(self._strings("tokens"))]
        self._kinds = self._numbers("token_type", Kind.NORMAL)
        while self._kinds and self._kinds[-1] == Kind.UNUSED:  # These only fill the embeddings up.
            del self._kinds[-1], self._tokens[-1]
        self._ids = dict(zip(self._tokens, range(len(self._tokens)), strict=True))
        if len(self._ids) < len(self._tokens):
            raise ModelError("its vocabulary has a token twice")

    def _strings(self, key: str) -> list[str]:
        listed = self._settings.values.get(key)
        if not isinstance(listed, list):
            raise ModelError(f"it lacks the list tokenizer.ggml.{key}")
        return listed

    def _numbers(self, key: str, default: int) -> list[Any]:
        count = len(self._strings("tokens"))
        listed = self._settings.values.get(key, np.full(count, default))
        if not isinstance(listed, np.ndarray) or len(listed) != count:
            raise ModelError(f"tokenizer.ggml.{key} must have a number for each token")
        return list(listed.tolist())

    def _id_of(self, name: str) -> int | None:
        usual = {"unknown": 0, "bos": 1, "eos": 2}.get(name) if self._model == "llama" else None
        id_ = self._settings.get(f"{name}_token_id", usual)
        return id_ if type(id_) is int and 0 <= id_ < len(self._tokens) else None

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        """In some vocabularies </s> is only a tag of HTML."""
        ends = {*map(self._id_of, ("eos", "eot", "eom")), *map(self._ids.get, _USUAL_ENDS)}
        tag = self._ids.get("</s>")
        if tag is not None and (
            self._kinds[tag] == Kind.CONTROL or self._ids.get("<s>", -1) == self._id_of("bos")
        ):
            ends.add(tag)
        return frozenset(end for end in ends if end is not None)

    def tokenizer(self) -> Tokenizer:
        try:
            built = self._byte_level() if self._model == "gpt2" else self._with_byte_fallback()
        except ModelError:
            raise
        except Exception as error:  # The library raises nothing narrower.
            raise ModelError(f"its tokenizer is damaged: {error!s:.200}") from None
        self._add_whole_tokens(built)
        ids = {name: self._id_of(key) for name, key in _NAMED.items()}
        named = {f"{name}_token": self._tokens[id_] for name, id_ in ids.items() if id_ is not None}
        adds_bos = self._settings.flag("add_bos_token", self._splitting.adds_bos) or self._model == "gemma4"
        adds = {"bos": adds_bos, "eos": self._settings.flag("add_eos_token", False)}
        added = {name: id_ for name, id_ in ids.items() if adds.get(name) and id_ is not None}
        built.post_processor = processors.TemplateProcessing(
            single=[part for part in ("bos", "$A", "eos") if part in added or part == "$A"],
            special_tokens=[
                {"id": name, "ids": [id_], "tokens": [self._tokens[id_]]} for name, id_ in added.items()
            ],
        )
        templates = self._templates(named["bos_token"] if "bos" in added else None)
        return Tokenizer(built, named, lambda: templates)

    def _byte_level(self) -> tokenizers.Tokenizer:
        model = tokenizers.models.BPE(
            self._ids, self._merges(), ignore_merges=self._splitting.keeps_known_words
        )
        built = tokenizers.Tokenizer(model)
        if self._settings.flag("normalizer.nfc", False):
            built.normalizer = normalizers.NFC()
        self._settings.choice("add_space_prefix", False)
        cuts = [pre_tokenizers.Split(tokenizers.Regex(each), "isolated") for each in self._splitting.patterns]
        built.pre_tokenizer = pre_tokenizers.Sequence(
            [*cuts, pre_tokenizers.ByteLevel(False, use_regex=False)]
        )
        built.decoder = decoders.ByteLevel()
        return built

    def _with_byte_fallback(self) -> tokenizers.Tokenizer:
        """SentencePiece, and Gemma 4's kin of it, which has merges."""
        is_gemma4 = self._model == "gemma4"
        merges = self._merges() if is_gemma4 else self._merges_by_score()
        built = tokenizers.Tokenizer(tokenizers.models.BPE(self._ids, merges, byte_fallback=True))
        has_lead = not is_gemma4 and self._settings.flag("add_space_prefix", True)
        built.normalizer = normalizers.Sequence(
            [normalizers.Prepend(_SPACE)] * has_lead + [normalizers.Replace(" ", _SPACE)]
        )
        if is_gemma4:
            built.pre_tokenizer = pre_tokenizers.Split(tokenizers.Regex("\n+"), "isolated")
        steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        built.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * has_lead)
        return built

    def _merges(self) -> list[tuple[str, str]]:
        """The first of a pair may itself be a space."""
        return [
            (merge[:gap], merge[gap + 1 :])
            for merge in self._strings("merges")
            if (gap := merge.find(" ", 1)) > 0
        ]

    def _merges_by_score(self) -> list[tuple[str, str]]:
        """SentencePiece joins the neighbours that make the best token. Of equals, it goes on with the leftmost."""
        ranked = [
            (-score, -cut, token[:cut], token[cut:])
            for token, score in zip(self._tokens, self._numbers("scores", 0), strict=False)
            for cut in range(1, min(len(token), _LONGEST_PIECE))
            if token[:cut] in self._ids and token[cut:] in self._ids
        ]
        return [each[2:] for each in sorted(ranked)]

    def _add_whole_tokens(self, built: tokenizers.Tokenizer) -> None:
        """These are found in the text before it is cut into words."""
        is_control = {
            id_: kind != Kind.USER_DEFINED
            for id_, kind in enumerate(self._kinds)
            if Kind.UNKNOWN <= kind <= Kind.USER_DEFINED
        }
        if self._model != "gemma4" and "</s>" in self._ids:
            is_control[self._ids["</s>"]] = self._ids["</s>"] in self.end_tokens
        is_control |= {self._ids[end]: True for end in _USUAL_ENDS if end in self._ids}
        built.add_tokens(
            [
                tokenizers.AddedToken(self._tokens[id_], special=is_it, normalized=False)
                for id_, is_it in is_control.items()
            ]
        )

    def _templates(self, bos: str | None) -> dict[str, str]:
        """llama.cpp begins every prompt with the BOS token if the file asks for it, so some templates leave it out."""
        return {
            key.removeprefix(_TEMPLATE).lstrip(".") or "default": (
                "{{ bos_token }}" + source
                if bos and bos not in source and "bos_token" not in source
                else source
            )
            for key, source in self._keys.items()
            if f"{key}.".startswith(f"{_TEMPLATE}.") and isinstance(source, str)
        }
