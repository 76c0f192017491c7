"""What the samplers for servers share. The first rank alone talks to them, in token ids.

Weights reach a server through a folder that both can read. A failed request is not tried again: a
server that has restarted has its first weights back. The run saves and ends, and its resume sends
the present ones.
"""

import asyncio
import json
import math
import os
import secrets
import shutil
import threading
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import httpx
from pydantic import AnyHttpUrl, NonNegativeInt, PositiveFloat, PositiveInt

from lightron_core.api import LightronError, Options, first_line, is_url
from lightron_core.api.family import Model
from lightron_core.api.parallel import Export
from lightron_core.api.sampling import Answer, DataFailure, Groups, Query, Sampler, SamplingOptions
from lightron_core.api.tools import Trainer, World
from lightron_plugins.samplers.weight_files import write_export

T = TypeVar("T")
Json = dict[str, Any]


class ServerOptions(Options):
    url: AnyHttpUrl | list[AnyHttpUrl]
    """Where it listens, as in `http://node7:8000`. Several servers share the prompts out."""
    folder: Path | None = None
    """Where weights are left for it, under one path on both sides. By default in `output_dir`."""
    adapters: bool = False
    """Send only `lora`'s adapters. The server must have the run's base model."""
    max_staleness: NonNegativeInt = 1
    """The steps by which its weights may lag. With 0 the run waits while it samples."""
    concurrency: PositiveInt = 256
    """The most requests in flight."""
    timeout: PositiveFloat = 600
    """Seconds that one request may take."""
    api_key_variable: str | None = None
    """The environment variable that holds its key, if it wants one."""


class ServerSampler(Sampler):
    """A subclass says what its server's requests and replies look like."""

    options_model = ServerOptions
    options: ServerOptions
    inexact = True

    def request(self, query: Query, seed: int, options: SamplingOptions) -> tuple[str, Json]:
        """The route and the body that ask for one answer. `self.adapter` names any adapter."""
        raise NotImplementedError

    def tokens_in(self, reply: Any) -> tuple[list[int], list[float]]:
        """The answer's ids and log-probabilities."""
        raise NotImplementedError

    def weight_requests(self, folder: str) -> list[tuple[str, Json]]:
        raise NotImplementedError

    adapter_routes: tuple[str, str]
    """Those that load and unload one."""

    def set_up(self, trainer: Trainer[Model], world: World) -> None:
        super().set_up(trainer, world)
        options, output_dir = self.options, trainer.ctx.config.output_dir
        if options.folder is None and is_url(output_dir):
            raise self.error("output_dir is a URL, so name a `folder` that the server can read.")
        if options.adapters and not trainer.ctx.without_adapters:
            raise self.error("`adapters` needs the plugin lora.")
        if options.api_key_variable and options.api_key_variable not in os.environ:
            raise self.error(f"api_key_variable: {options.api_key_variable} is not set.")
        self.max_staleness = options.max_staleness
        self.adapter: str | None = None
        self._folder = (options.folder or output_dir / "sampler").resolve()
        self._sent: Path | None = None
        self._urls = options.url if isinstance(options.url, list) else [options.url]
        self._vocab = trainer.model.config.get_text_config().vocab_size

    def load_weights(self, export: Callable[[bool], Export]) -> None:
        # A name of its own each time, since a server may cache by name or still map the old files.
        name = f"lightron-{self.world.gather(secrets.token_hex(4))[0]}"
        folder, wanted = self._folder / name, export(self.options.adapters)
        failure = write_export(wanted, folder, self.trainer.ctx.dtype, self.world.rank == 0)
        if failure := self.world.gather(failure)[0]:
            raise DataFailure(f"{self.place}: {failure}")
        requests = self.weight_requests(str(folder))
        if self.options.adapters:
            load, unload = self.adapter_routes
            requests = [(load, {"lora_name": name, "lora_path": str(folder)})]
            requests += [(unload, {"lora_name": self.adapter})] if self.adapter else []
            self.adapter = name
        self._started(lambda: self._send_to_all(requests))()
        for old in self._folder.glob("lightron-????????") if self.world.rank == 0 else ():
            if old == self._sent or (old != folder and self.options.folder is None):
                shutil.rmtree(old, ignore_errors=True)
        self._sent = folder

    def start(self, queries: Sequence[Query], options: SamplingOptions) -> Callable[[], Groups]:
        for picture in (each for query in queries for each in query.attachments.values()):
            raise self.error(
                f"{picture.place} has a picture, which only the sampler `model` takes."
            )
        return self._started(lambda: self._answer_all(queries, options))

    def close(self) -> None:
        if loop := vars(self).get("_loop"):
            loop.call_soon_threadsafe(lambda: [task.cancel() for task in asyncio.all_tasks(loop)])

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        loop = asyncio.new_event_loop()
        threading.Thread(target=loop.run_forever, name="lightron-sampler", daemon=True).start()
        return loop

    def _started(self, work: Callable[[], Coroutine[Any, Any, T]]) -> Callable[[], T]:
        """Begin on the first rank. Returns what waits, and gives all ranks the result."""
        future: Future[T] | None = None
        if self.world.rank == 0:
            future = asyncio.run_coroutine_threadsafe(work(), self._loop)

        def wait() -> T:
            outcome: Any = None
            try:
                with self.world.watchdog.long_task():
                    outcome = future and future.result()
            except LightronError as error:
                outcome = DataFailure(f"{self.place}: {error}")
            if isinstance(outcome := self.world.gather(outcome)[0], DataFailure):
                raise outcome
            return outcome

        return wait

    def _client(self) -> httpx.AsyncClient:
        key = os.environ.get(self.options.api_key_variable or "")
        return httpx.AsyncClient(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            limits=httpx.Limits(max_connections=None),
            timeout=None,
        )

    async def _send_to_all(self, requests: list[tuple[str, Json]]) -> None:
        async def send(client: httpx.AsyncClient, url: AnyHttpUrl) -> None:
            for route, body in requests:
                await self._post(client, url, route, body)

        async with self._client() as client:
            await _together([send(client, url) for url in self._urls])

    async def _answer_all(self, queries: Sequence[Query], options: SamplingOptions) -> Groups:
        room = asyncio.Semaphore(self.options.concurrency)

        async def answer(client: httpx.AsyncClient, number: int, seed: int) -> Answer:
            url = self._urls[number % len(self._urls)]  # a group on one, which caches its prompt
            async with room:
                reply = await self._post(client, url, *self.request(queries[number], seed, options))
            return self._checked(reply, queries[number], url)

        async with self._client() as client:
            asked = [(number, seed) for number, each in enumerate(queries) for seed in each.seeds]
            answers = iter(await _together([answer(client, *each) for each in asked]))
        return [[next(answers) for _ in query.seeds] for query in queries]

    async def _post(
        self, client: httpx.AsyncClient, url: AnyHttpUrl, route: str, body: Json
    ) -> Any:
        where = f"{_shown(url)}{route}"
        try:
            async with asyncio.timeout(self.options.timeout):
                response = await client.post(f"{str(url).rstrip('/')}{route}", json=body)
        except TimeoutError:
            cause = f"has not replied in {self.options.timeout:g} s (see `timeout`)"
            raise LightronError(f"{where} {cause}.") from None
        except httpx.HTTPError as error:
            raise LightronError(f"{where} cannot be reached: {first_line(error)}.") from None
        try:
            reply = response.json()
        except ValueError:
            reply = response.text
        if not response.is_success or (isinstance(reply, dict) and reply.get("success") is False):
            raise LightronError(f"{where} replied {response.status_code}: {response.text!r:.300}.")
        return reply

    def _checked(self, reply: Any, query: Query, url: AnyHttpUrl) -> Answer:
        try:
            ids, logprobs = self.tokens_in(reply)
            is_sound = len(ids) == len(logprobs) and math.isfinite(sum(logprobs))
            is_sound &= all(type(each) is int and 0 <= each < self._vocab for each in ids)
            has_stopped = ids[-1] in query.stop_ids and len(ids) <= query.max_new_tokens
        except (LookupError, TypeError):
            is_sound = has_stopped = False
        if not is_sound or not (has_stopped or len(ids) == query.max_new_tokens):
            shown = json.dumps(reply)
            raise LightronError(
                f"{_shown(url)} gave no whole answer with log-probabilities: {shown:.300}"
            )
        return Answer(ids, logprobs, "stop" if has_stopped else "length")


def _shown(url: AnyHttpUrl) -> str:
    """Without any password."""
    return f"{url.scheme}://{url.host}:{url.port}"


async def _together(calls: list[Coroutine[Any, Any, T]]) -> list[T]:
    """The first failure cancels the others."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(call) for call in calls]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [task.result() for task in tasks]
