"""The one error that users are meant to read."""

import difflib
import re
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path


class LightronError(Exception):
    """A mistake in a config, data or command. It is shown as one message, without a traceback."""


class ReadError(LightronError):
    """Data could not be read, which may be the network's fault and pass."""


_SHOW_CURSOR = "\x1b[?25h"  # a progress bar that was cut short has hidden it
# What other trainers call things, where spelling alone would point the wrong way.
_SYNONYMS = {
    "learning_rate": ("lr",),
    "total_steps": ("max_steps", "steps"),
    "epochs": ("num_epochs", "num_train_epochs"),
    "warmup_fraction": ("warmup_ratio",),
    "global_batch_size": ("batch_size", "gradient_accumulation_steps"),
    "seq_length": ("max_length", "block_size", "context_length"),
    "bf16": ("fp16", "float16", "bfloat16", "half"),
}


def counted(number: int, noun: str) -> str:
    plural = f"{noun}es" if noun.endswith("ch") else f"{noun}s"
    return f"{number:,} {noun if number == 1 else plural}"


def suggest(word: object, choices: Iterable[object]) -> str:
    """A sentence with the choice nearest to `word`, or with all of them if none is near."""
    names = sorted(map(str, choices))
    typed = str(word).lower()
    meant = [name for name in names if typed in _SYNONYMS.get(name, ())]
    if near := meant or difflib.get_close_matches(typed, names, n=1):
        return f"Did you mean {near[0]!r}?"
    return f"Choose from: {', '.join(names)}." if names else "There are none to choose from."


def nearest_path(path: Path) -> str:
    """A sentence that helps with a path which does not exist."""
    if isinstance(path, Path) and path.parent.is_dir():
        hint = suggest(path.name, [each.name for each in path.parent.iterdir()])
        if hint.endswith("?"):
            return hint
    return "" if path.is_absolute() else f"Relative paths start at {Path.cwd()}."


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def printable(text: str) -> str:
    """Users' text, with escapes for what could steer a terminal or is not in its encoding."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    text = text.encode(encoding, "backslashreplace").decode(encoding)
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: f"\\x{ord(found[0]):02x}", text)


def line_breaks(text: str, width: int, indent: int = 0) -> list[int]:
    """The spaces at which to break `text` for a terminal, which would break it within words.

    The lines that follow a break are taken to be indented. A word that fits no line stays whole.
    """
    breaks = []
    start = 0  # where the present line would begin, if its indent were part of the text
    for word in re.finditer(r"\n|(?<=\S) +\S+", text):
        if word[0] == "\n":
            start = word.end()
        elif word.end() - start > width:
            breaks.append(word.start())
            start = word.start() + 1 - indent
    return breaks


def error_line(message: str) -> str:
    """A message as standard error shows it."""
    text = f"error: {printable(message)}"
    if not sys.stderr.isatty():
        return text
    letters = list(text)
    if "Traceback" not in text:
        for index in line_breaks(text, shutil.get_terminal_size().columns):
            letters[index] = "\n"
    return _SHOW_CURSOR + "".join(letters)


def size_in_words(size: float) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20)):
        if size >= scale:
            return f"{size / scale:,.1f} {unit}"
    return f"{size / 2**10:,.1f} KiB"


def error_at(place: str, error: object) -> LightronError:
    text = str(error)
    return LightronError(f"{place}: {text}{'' if text.endswith(('.', '?')) else '.'}")
