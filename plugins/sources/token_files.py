"""Files of token ids: Megatron's .bin with its .idx, NumPy's .npy, and flat .bin or .npy."""

import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from lightron_core.api import RemotePath, as_path, error_at, first_line
from lightron_core.api.data import ReadError, SourceOptions, check_highest_id

_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # mark, version, type, sequences, documents + 1
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_LLM_C_TYPES = {20240520: "<u2", 20240801: "<u4"}  # by the first of its header's 256 int32
PART = 1 << 16
"""A long document counts as examples of this many tokens, each of which joins the one before."""


def _read(path: Path, dtype: Any, start: int, count: int) -> np.ndarray:
    """`count` values from the byte `start` on."""
    size = count * np.dtype(dtype).itemsize
    if isinstance(path, RemotePath) and size:
        with _reading(path):
            content = path.read_bytes(start, start + size)
    else:
        with _opened(path) as stream:
            stream.seek(start)
            content = stream.read(size)
    if len(content) < size:
        raise error_at(str(path), f"it ends before byte {start + size:,}, so it was cut short")
    return np.frombuffer(content, dtype)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ReadError(f"{path}: cannot be read: {error.strerror}.") from None


@contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    with _reading(path), path.open("rb") as stream:
        yield stream


class TokenFile:
    """Making one reads only its header."""

    def __init__(self, path: Path, options: SourceOptions, vocab: int) -> None:
        self.path, self._vocab, self._separator = path, vocab, options.separator_id
        self.index: Path | None = as_path(f"{str(path).removesuffix(path.suffix)}.idx")
        self._start, self._row_length, self.documents = 0, 0, 0
        with _reading(path):
            self._bytes = path.stat().st_size
        stated = None
        if self.index.is_file():
            stated = self._read_megatron_header(self.index)
        else:
            self.index, stated = None, self._read_own_header()
        if stated is None and options.token_dtype is None:
            raise error_at(
                str(path), "nothing says how wide its ids are. Set `token_dtype`, as in uint16"
            )
        self._dtype = np.dtype(stated or options.token_dtype)
        if options.token_dtype and self._dtype != np.dtype(options.token_dtype):
            raise error_at(str(path), f"its ids are {self._dtype}, not as `token_dtype` says")
        self.length, odd = divmod(self._bytes - self._start, self._dtype.itemsize)
        if odd:
            raise error_at(str(path), f"its size is no whole number of {self._dtype} ids")
        if self.documents and self._separator is not None:
            raise error_at(str(path), "it marks its documents itself, so leave out `separator_id`")
        if self.index and (end := self._sequences_end()) != self._bytes:
            raise error_at(str(path), f"it has {self._bytes:,} bytes, and its .idx lists {end:,}")

    def read(self, start: int, stop: int) -> np.ndarray:
        count = max(0, min(stop, self.length) - start)
        ids = _read(self.path, self._dtype, self._start + start * self._dtype.itemsize, count)
        if count:
            place = f"{self.path}, token {start + int(ids.argmax()):,}"
            check_highest_id(int(ids.max()), place, self._vocab)
            if ids.min() < 0:
                raise error_at(
                    f"{self.path}, token {start + int(ids.argmin()):,}", "its id is negative"
                )
        return ids.astype(np.int32)

    @property
    def parts(self) -> int:
        """Its examples come in this many parts, each of about PART tokens."""
        count = math.ceil(self.length / PART)
        return min(count, self.documents) if self.documents else count

    def examples(self, parts: range) -> tuple[np.ndarray, bool]:
        """The borders of the examples in `parts`, and whether the first joins the one before."""
        if self.documents:
            first, last = (self.documents * n // self.parts for n in (parts.start, parts.stop))
            return np.unique(self._document_starts(first, last + 1)), False
        start = parts.start * PART
        stop = min(parts.stop * PART, self.length)
        if self._separator is None:
            return np.array([start, stop]), start > 0
        before = max(0, start - 1)
        ends = before + 1 + np.flatnonzero(self.read(before, stop) == self._separator)
        return np.unique([start, *ends, stop]), start > 0 and start not in ends[:1]

    def has_separator(self, borders: np.ndarray) -> bool:
        """Whether the examples between `borders` hold one."""
        end = int(borders[-1])
        return len(borders) > 2 or self._separator in self.read(max(0, end - 1), end)

    def _document_starts(self, first: int, stop: int) -> np.ndarray:
        if self.index is None:
            return np.arange(first, stop) * self._row_length
        # After the header come each sequence's length and byte offset, then each document's first.
        offsets = _MEGATRON_HEADER.size + 4 * self._sequences
        sequences = _read(self.index, "<i8", offsets + 8 * (self._sequences + first), stop - first)
        if (np.diff(sequences, prepend=0, append=self._sequences) < 0).any():
            raise error_at(str(self.index), "its documents are out of order")
        low = int(sequences[0])
        high = min(int(sequences[-1]) + 1, self._sequences)
        starts = np.append(_read(self.index, "<i8", offsets + 8 * low, high - low), self._bytes)
        if (np.diff(starts, prepend=0) < 0).any():
            raise error_at(str(self.index), "its sequences are out of order")
        return starts[sequences - low] // self._dtype.itemsize

    def _sequences_end(self) -> int:
        assert self.index
        if not (count := self._sequences):
            return 0
        [length] = _read(self.index, "<i4", _MEGATRON_HEADER.size + 4 * (count - 1), 1)
        [offset] = _read(self.index, "<i8", _MEGATRON_HEADER.size + 12 * count - 8, 1)
        return int(offset) + int(length) * self._dtype.itemsize

    def _read_megatron_header(self, index: Path) -> str:
        header = _read(index, "u1", 0, _MEGATRON_HEADER.size).tobytes()
        mark, version, kind, self._sequences, borders = _MEGATRON_HEADER.unpack(header)
        if (mark, version) != (b"MMIDIDX\0\0", 1) or kind not in _MEGATRON_TYPES or not borders:
            raise error_at(str(index), "this is not Megatron's index of whole numbers, version 1")
        self.documents = borders - 1
        return _MEGATRON_TYPES[kind]

    def _read_own_header(self) -> str | None:
        start = _read(self.path, "u1", 0, min(8, self._bytes)).tobytes()
        if self._bytes >= 1024 and (dtype := _LLM_C_TYPES.get(int.from_bytes(start[:4], "little"))):
            self._start = 1024
            [stated] = _read(self.path, "<i4", 8, 1)
            if (found := (self._bytes - 1024) // np.dtype(dtype).itemsize) != stated:
                cause = f"its header counts {stated:,} tokens, and it has {found:,}"
                raise error_at(str(self.path), cause)
            return dtype
        if not start.startswith(b"\x93NUMPY"):
            return None
        formats = np.lib.format
        with _opened(self.path) as stream:
            try:
                is_first = formats.read_magic(stream) == (1, 0)
                read = formats.read_array_header_1_0 if is_first else formats.read_array_header_2_0
                shape, is_transposed, kind = read(stream)
            except ValueError as error:
                raise error_at(
                    str(self.path), f"its header is damaged: {first_line(error)}"
                ) from None
            self._start = stream.tell()
        if kind.kind not in "iu" or len(shape) not in (1, 2) or (is_transposed and len(shape) == 2):
            raise error_at(str(self.path), f"expected rows of whole numbers, found {kind} {shape}")
        if self._start + kind.itemsize * int(np.prod(shape)) != self._bytes:
            raise error_at(str(self.path), f"its size does not fit its shape {shape}")
        if len(shape) == 2:
            self.documents, self._row_length = shape
        return kind.str
