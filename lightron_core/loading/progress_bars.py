"""Keeps other libraries' progress bars off the console."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def without_bars(logging: Any) -> Iterator[None]:
    """`logging` is that module of transformers or of datasets. The user's setting comes back."""
    was_on = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_on:
            logging.enable_progress_bar()
