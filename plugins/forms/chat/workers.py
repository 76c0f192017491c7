"""Runs a function over items in forked processes: on all cores, and within limits.

A chat template is a program from someone else. Only a process of its own can be stopped when it
never ends, or kept from taking all memory. multiprocessing's pools can do neither for one item.
"""

import gc
import os
import pickle
import resource
import signal
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO, NoReturn, TypeVar

from lightron_core.api import LightronError

Item = TypeVar("Item")
Result = TypeVar("Result")

MEMORY_LIMIT = 2 << 30
_ITEMS_A_WORKER = 16  # fewer are not worth a fork


class Overrun(Exception):
    """An item took more time or memory than it may."""


def map_in_processes(
    function: Callable[[Item], Result], items: Sequence[Item], seconds: Callable[[Item], float]
) -> Iterator[Result]:
    """The results in order. An item's LightronError, or an Overrun, is raised in its place."""
    count = max(1, min(len(os.sched_getaffinity(0)), len(items) // _ITEMS_A_WORKER))
    with ExitStack() as workers:
        pipes = [_start(workers, function, items[n::count], seconds) for n in range(count)]
        for index in range(len(items)):
            try:
                result = pickle.load(pipes[index % count])
            except (EOFError, pickle.UnpicklingError):
                raise Overrun from None
            if isinstance(result, Exception):
                raise result
            yield result


def _start(
    workers: ExitStack,
    function: Callable[[Item], Result],
    items: Sequence[Item],
    seconds: Callable[[Item], float],
) -> BinaryIO:
    reading, writing = os.pipe()
    with warnings.catch_warnings():  # the child runs plain Python, and needs no other thread's lock
        warnings.simplefilter("ignore", DeprecationWarning)
        pid = os.fork()
    if pid == 0:
        os.close(reading)
        _work(function, items, seconds, writing)
    os.close(writing)
    workers.callback(os.waitpid, pid, 0)
    workers.callback(os.kill, pid, signal.SIGKILL)
    return workers.enter_context(os.fdopen(reading, "rb"))


def _work(
    function: Callable[[Item], Result],
    items: Sequence[Item],
    seconds: Callable[[Item], float],
    descriptor: int,
) -> NoReturn:
    try:
        gc.freeze()  # collecting the parent's garbage, such as a process group, could hang here
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        with suppress(OSError, ValueError):  # a lower limit is in force already
            used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + MEMORY_LIMIT,) * 2)
        with os.fdopen(descriptor, "wb") as pipe:
            for item in items:
                # Processor time, so a busy or paused machine does not count. The kernel ends us.
                signal.setitimer(signal.ITIMER_PROF, seconds(item))
                try:
                    result: object = function(item)
                except LightronError as error:
                    result = LightronError(str(error))
                except MemoryError:
                    result = Overrun()
                except Exception as error:
                    result = error
                pickle.dump(result, pipe)
                pipe.flush()
    finally:
        os._exit(0)
