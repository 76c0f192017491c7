"""Calls a user's functions, plain or async, on the first rank and within a time limit."""

import asyncio
import inspect
import signal
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from concurrent.futures import wait
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from lightron_core.api import LightronError, first_line
from lightron_core.api.sampling import DataFailure
from lightron_core.api.tools import World

T = TypeVar("T")
# Checkers of answers, such as math-verify, use SIGALRM for their own limits.
_INTERRUPTION = signal.SIGVTALRM


class Overdue(BaseException):
    """No Exception, so that the function's own `except` lets it through."""


def on_first_rank(world: World, work: Callable[[], T]) -> T:
    """All ranks get its result or, if it raises, a failure at which the run saves."""
    result = failure = None
    if world.rank == 0:
        try:
            with world.watchdog.long_task():
                result = work()
        except LightronError as error:
            failure = str(error)
        except Exception as error:  # from a value that a user's function has returned
            failure = f"handling a function's result {what_went_wrong(error, 0)}."
    result, failure = world.gather((result, failure))[0]
    if failure:
        raise DataFailure(failure)
    return result


def accepted_by(function: Callable[..., Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Those that its signature has room for."""
    parameters = inspect.signature(function).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return {name: value for name, value in keywords.items() if takes_any or name in parameters}


def outcomes_of(calls: Sequence[Callable[[], Any]], seconds: float) -> list[Any]:
    """Each call's result or exception. Async ones run together.

    Once a call is Overdue no other begins, so the list may be short.
    """
    outcomes: list[Any] = []
    for call in calls:
        try:
            with _time_limit(seconds):
                outcomes.append(call())
        except (Exception, SystemExit) as error:
            outcomes.append(error)
        except Overdue as error:
            outcomes.append(error)
            break
    futures = {
        number: asyncio.run_coroutine_threadsafe(_awaited(outcome), _event_loop())
        for number, outcome in enumerate(outcomes)
        if inspect.isawaitable(outcome)
    }
    done = wait(futures.values(), seconds).done
    for number, future in futures.items():
        outcomes[number] = future.result() if future in done else Overdue()
        future.cancel()
    return outcomes


def what_went_wrong(error: BaseException, seconds: float) -> str:
    """The end of a sentence about the function."""
    if isinstance(error, Overdue):
        return f"did not return within {seconds:g} s (see `timeout`)"
    if isinstance(error, LightronError):
        return f"failed: {str(error).rstrip('.')}"
    frames = traceback.extract_tb(error.__traceback__)[1:]
    where = f" in {Path(frames[-1].filename).name}, line {frames[-1].lineno}" if frames else ""
    return f"raised {type(error).__name__}{where}: {first_line(error).rstrip('.'):.300}"


async def _awaited(awaitable: Awaitable[Any]) -> Any:
    try:
        return await awaitable
    except (Exception, SystemExit) as error:
        return error


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for the process, since a function's clients stay bound to the loop that made them."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="lightron-async", daemon=True).start()
    return loop


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Only the main thread can be interrupted."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    ended, own = threading.Event(), threading.get_ident()

    def interrupt(*_: object) -> None:
        if not ended.is_set():
            raise Overdue

    def watch() -> None:
        ended.wait(seconds)
        while not ended.is_set():  # again and again, in case a bare `except` has caught it
            signal.pthread_kill(own, _INTERRUPTION)
            ended.wait(0.5)

    before = signal.signal(_INTERRUPTION, interrupt)
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        ended.set()
        watcher.join()
        signal.signal(_INTERRUPTION, before)
