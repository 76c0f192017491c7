"""The run's tokenizer: one of transformers', or plain bytes. It is loaded only if it is used."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from lightron_core.cache import content_digest
from lightron_core.config.schema import ModelOptions
from lightron_core.errors import LightronError, first_line
from lightron_core.loading.hub import SMALL_FILES, Hub, small_files
from lightron_core.textfile import read_json

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model")
_PROCESSORS_TEMPLATE = "chat_template.json"
_BYTES_END = "<|end|>"


class Tokenizer:
    def __init__(
        self, folder: Path | None, trust_remote_code: bool = False, new_tokens: Sequence[str] = ()
    ) -> None:
        """Without a folder, ids 0 to 255 are UTF-8's bytes and 256 ends a document."""
        self.folder = folder
        self.new_tokens = list(new_tokens)
        self._is_bytes = not folder and not new_tokens
        self._trusted = trust_remote_code
        self.has_processors_template = False

    @property
    def size(self) -> int:
        return 257 if self._is_bytes else len(self.full)

    @property
    def text_size(self) -> int:
        """Without last tokens that only stand for images, which a text model need not embed."""
        size = self.size
        names = getattr(self.full, "_special_tokens_map", {})
        images = {str(token) for name, token in names.items() if name.startswith("image")}
        while self.full.convert_ids_to_tokens(size - 1) in images:
            size -= 1
        return size

    @cached_property
    def end_ids(self) -> list[int]:
        end = self.full.eos_token_id if self.folder else 256
        return [] if end is None else [end]

    @cached_property
    def end_text(self) -> str:
        return str(self.full.eos_token or "") if self.folder else ""

    @property
    def stop_ids(self) -> list[int]:
        """The tokens at which the model beside this tokenizer stops generating."""
        path = self.folder and self.folder / "generation_config.json"
        stops = read_json(path).get("eos_token_id") if path and path.exists() else None
        return [stops] if isinstance(stops, int) else list(stops or ())

    @cached_property
    def start_ids(self) -> list[int]:
        """What the tokenizer itself puts before a text."""
        start = self.full.bos_token_id if self.folder else None
        return [start] if start is not None and self.full("a").input_ids[0] == start else []

    def take_processors_template(self) -> None:
        """With pictures it is the one that counts, even if the tokenizer has another."""
        if self.folder and (path := self.folder / _PROCESSORS_TEMPLATE).exists():
            self.full.chat_template = read_json(path).get("chat_template")

    def fingerprint(self) -> str:
        if not self.folder:
            return " ".join(["bytes", *self.new_tokens])
        files = {file for pattern in SMALL_FILES for file in self.folder.glob(pattern)}
        own = content_digest(sorted(file for file in files if file.name != "config.json"))
        return " ".join([own, *self.new_tokens])

    def encode(self, texts: list[str]) -> list[Any]:
        """Each text's ids, with nothing added. The texts are spread over all cores."""
        if self._is_bytes:
            return [np.frombuffer(text.encode(), dtype=np.uint8) for text in texts]
        if not self.full.is_fast:
            return [self.full.encode(text, add_special_tokens=False) for text in texts]
        return [
            each.ids for each in self._backend.encode_batch_fast(texts, add_special_tokens=False)
        ]

    def encode_with_offsets(self, texts: list[str]) -> list[Any]:
        if not self.full.is_fast:
            raise LightronError("model.tokenizer: fine-tuning needs one with a tokenizer.json.")
        return list(self._backend.encode_batch(texts, add_special_tokens=False))

    @cached_property
    def _backend(self) -> Any:
        backend = self.full.backend_tokenizer
        backend.no_truncation()
        backend.no_padding()
        return backend

    @cached_property
    def full(self) -> Any:
        """transformers' tokenizer object."""
        full = self._load()
        if not full.chat_template and self.folder and (self.folder / _PROCESSORS_TEMPLATE).exists():
            full.chat_template = read_json(self.folder / _PROCESSORS_TEMPLATE).get("chat_template")
            self.has_processors_template = True
        if self.new_tokens:
            tokens = {"extra_special_tokens": self.new_tokens}
            full.add_special_tokens(tokens, replace_extra_special_tokens=False)
        return full

    def _load(self) -> Any:
        if not self.folder:
            return _byte_tokenizer()
        from transformers import AutoTokenizer

        try:
            return AutoTokenizer.from_pretrained(self.folder, trust_remote_code=self._trusted)
        except Exception as error:  # the tokenizers library raises plain Exception
            cause = first_line(error)
            raise LightronError(f"model.tokenizer: cannot load {self.folder}: {cause}") from None


def find_tokenizer(options: ModelOptions, model_folder: Path | None, hub: Hub) -> Tokenizer | None:
    """None for a model that comes without one, which can still train on token ids."""
    name = options.tokenizer
    if name == "bytes" or not (name or model_folder):
        return Tokenizer(None, new_tokens=options.new_tokens)
    patterns = small_files(options.trust_remote_code)
    is_the_models = name in (None, options.name)
    folder = model_folder if is_the_models else hub.fetch(str(name), patterns, "model.tokenizer")
    if folder and any((folder / file).exists() for file in _VOCABULARY_FILES):
        return Tokenizer(folder, options.trust_remote_code, options.new_tokens)
    if options.new_tokens and not name:
        raise LightronError("model.new_tokens: the model has no tokenizer to add them to.")
    if name:
        raise LightronError(f"model.tokenizer: {name} has no tokenizer.json.")
    return None


def _byte_tokenizer() -> Any:
    import tokenizers
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    vocabulary = {character: byte for byte, character in bytes_to_unicode().items()}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(
        add_prefix_space=False, use_regex=False
    )
    backend.decoder = tokenizers.decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=_BYTES_END)
