"""A tokenizer as llama.cpp's settings. They are read from the one that the run has used."""

import json
import re
from collections.abc import Iterator
from typing import Any

from gguf import TokenType

from lightron_core.api import LightronError
from lightron_core.api.data import Tokenizer
from lightron_plugins.commands.export.gguf.architecture import CONVERTER

_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_BY_CASE = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_LLAMA3 = rf"{_ENDINGS}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}"
_QWEN2 = _LLAMA3.replace("{1,3}", "")
_QWEN35 = _QWEN2.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}")
# llama.cpp has the ways to split a text into words built in, and a file names one.
SPLITS = {
    ("words",): "gpt-2",
    ("digits", "words"): "smollm",
    (_LLAMA3,): "llama-bpe",
    (_QWEN2,): "qwen2",
    (_QWEN35,): "qwen35",
    (rf"{_BY_CASE}|\p{{N}}|{_SIGNS}[\r\n/]*|{_SPACES}",): "tekken",
}


def _steps(part: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    if part and part["type"] == "Sequence":
        for step in part.get("pretokenizers") or part.get("normalizers") or ():
            yield from _steps(step)
    elif part:
        yield part


def _splits(steps: list[dict[str, Any]]) -> Iterator[str]:
    for step in steps:
        if step["type"] == "Digits" and step["individual_digits"]:
            yield "digits"
        elif step["type"] == "Split":
            yield str(step["pattern"].get("Regex"))
        elif step["type"] != "ByteLevel" or step["add_prefix_space"]:
            yield step["type"]
        elif step["use_regex"]:
            yield "words"


def _refusal(cause: str) -> LightronError:
    return LightronError(f"--format gguf: the tokenizer {cause}. {CONVERTER}")


def _of_bytes(description: dict[str, Any]) -> dict[str, Any]:
    model = description["model"]
    merges = [" ".join(pair) for pair in model["merges"]]
    splits = tuple(_splits(list(_steps(description["pre_tokenizer"])))) if merges else ("words",)
    if splits not in SPLITS:
        raise _refusal("splits text into words in a way that Lightron knows no name for")
    name = SPLITS[splits]
    if name == "llama-bpe" and not model.get("ignore_merges"):
        name = "dbrx"  # the same split, but a word of the vocabulary is still merged step by step
    # llama.cpp wants a merge. One that makes no token is undone again.
    return {"model": "gpt2", "pre": name, "merges": merges or ["~ ~"]}


def _of_pieces(description: dict[str, Any], tokens: list[str]) -> dict[str, Any]:
    """As SentencePiece: of all neighbours, those are joined that make the best-scoring token."""
    merges = description["model"]["merges"]
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    steps = [*_steps(description["normalizer"]), *_steps(description["pre_tokenizer"])]
    return {
        "model": "llama",
        "scores": [-float(ranks.get(token, len(merges))) for token in tokens],
        "add_space_prefix": any(
            step["type"] == "Prepend" or step.get("prepend_scheme", "never") != "never"
            for step in steps
        ),
    }


def stop_ids(tokenizer: Tokenizer) -> list[int]:
    return list(dict.fromkeys([*tokenizer.end_ids, *tokenizer.stop_ids]))


def describe_tokenizer(tokenizer: Tokenizer, size: int) -> dict[str, Any]:
    """By GGUF's keys. `size` is that of the model's vocabulary, which may be padded."""
    full = tokenizer.full
    description = json.loads(full.backend_tokenizer.to_str()) if full.is_fast else {"model": {}}
    if description["model"].get("type") != "BPE":
        raise _refusal("is not of the kind BPE")
    has_pieces = description["model"].get("byte_fallback")
    usual = ("NFC", "Prepend", "Replace") if has_pieces else ("NFC",)
    if others := [s["type"] for s in _steps(description["normalizer"]) if s["type"] not in usual]:
        raise _refusal(f"changes text by {others[0]}, which llama.cpp would leave out")
    if full("").input_ids != tokenizer.start_ids:
        raise _refusal("adds other tokens to a text than its `bos_token`")
    tokens, kinds = [f"[PAD{n}]" for n in range(size)], [TokenType.UNUSED] * size
    added = {each["id"]: each["special"] for each in description["added_tokens"]}
    for token, number in ((t, n) for t, n in full.get_vocab().items() if n < size):
        tokens[number], kinds[number] = token, TokenType.NORMAL
        if has_pieces and re.fullmatch(r"<0x[0-9A-F]{2}>", token):
            kinds[number] = TokenType.BYTE
        elif added.get(number):
            kinds[number] = TokenType.CONTROL
        elif number in added and token.strip("▁"):  # runs of spaces come from merges
            kinds[number] = TokenType.USER_DEFINED
    settings = _of_pieces(description, tokens) if has_pieces else _of_bytes(description)
    stops = dict(zip(("eos", "eot", "eom"), stop_ids(tokenizer), strict=False))
    ids = {"bos": full.bos_token_id, "unknown": full.unk_token_id, "padding": full.pad_token_id}
    settings |= {f"{role}_token_id": n for role, n in (ids | stops).items() if n is not None}
    settings |= {"tokens": tokens, "token_type": list(map(int, kinds)), "add_eos_token": False}
    settings["add_bos_token"] = bool(tokenizer.start_ids)
    return {f"tokenizer.ggml.{key}": value for key, value in settings.items()}
