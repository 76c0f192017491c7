"""Saves checkpoints while training goes on: the pause is one copy into host memory."""

import shutil
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightron_core.checkpoint.copies import checksum, digest, drifted
from lightron_core.checkpoint.folder import (
    FORMAT,
    CheckpointFolder,
    describe_file,
)
from lightron_core.checkpoint.origin import CARRIED, Origin
from lightron_core.checkpoint.places import sync, write_durably
from lightron_core.checkpoint.state import held_state, layout_of
from lightron_core.checkpoint.storage import WEIGHTS, Piece, Pieces, write_pieces
from lightron_core.checkpoint.tensor_files import write_safetensors
from lightron_core.engine.mesh import NEVER
from lightron_core.engine.step import notify
from lightron_core.engine.trainer import Trainer
from lightron_core.errors import LightronError
from lightron_core.model.base import Model
from lightron_core.remote import is_url
from lightron_core.run.run_folder import RunFolder
from lightron_core.run.world import World
from lightron_core.version import __version__


class Saver:
    """Every rank makes one, and calls it at the same steps."""

    def __init__(
        self,
        trainers: Sequence[Trainer[Model]],
        origin: Origin,
        about: dict[str, Any],
        model_files: dict[str, bytes],
        world: World,
        folder: RunFolder,
    ) -> None:
        """`trainers` are the run's and any reference's. `about` goes into every manifest."""
        self._trainers = trainers
        self._trainer = trainers[0]
        self.model_files = model_files
        self._about = about | origin.for_manifest()
        self._carried = origin.carried
        self._last_carried: tuple[Path, dict[str, int]] | None = None
        self._config = self._trainer.ctx.config
        self._rank, self._watchdog = world.rank, world.watchdog
        self._checkpoints = CheckpointFolder(self._config.output_dir)
        self._folder = folder
        self._place = self._checkpoints.place
        self._group = dist.new_group(backend="gloo", timeout=NEVER)  # apart from training's traffic
        self._worker = ThreadPoolExecutor(1, "lightron-checkpoint")
        self._thread = self._worker.submit(threading.current_thread).result()
        self._pending: Future[None] | None = None
        self._writers = self._choose_writers(self._all_gather(world.node))

    def save(self, step: int, cursors: Mapping[str, Any], spared: Collection[int] = ()) -> None:
        """`cursors` are the streams' places. Pruning leaves the steps `spared` alone."""
        self.wait()
        notify(self._trainer.ctx.before_save, step)
        background = self._config.checkpoint.background
        state, digests = self._stage(copy=background)
        if self._trainer.ctx.device.type == "cuda":
            torch.cuda.synchronize()
        options, optimizer = self._config.checkpoint, self._trainer.optimizer
        progress = {
            "step": step,
            "updates": optimizer.updates,
            "recent_norms": list(optimizer.recent_norms.norms),
            "cursors": dict(cursors),
            "permanent": bool(
                options.keep_every and step % (options.keep_every * options.interval) == 0
            ),
        }
        records = self._folder.records() if self._rank == 0 else {}
        self._pending = self._worker.submit(self._save, progress, state, digests, records, spared)
        if not background:
            self.wait()

    def poll(self) -> None:
        """Raise the error of a save that has failed."""
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            with self._watchdog.awaiting("is saving a checkpoint", self._thread):
                pending.result()

    def close(self) -> None:
        self._worker.shutdown(wait=False)

    def _stage(self, copy: bool) -> tuple[dict[Piece, Tensor], dict[Piece, Tensor]]:
        """On the host: what this rank writes, and a digest of each weight that has copies."""
        state, digests = {}, {}
        may_differ = bool(self._trainer.ctx.stack.inexact)
        for trainer in self._trainers:
            for held in held_state(trainer):
                if held.writer == self._rank:
                    state[held.piece] = _on_host(held.tensor, copy)
                if held.has_copies and held.piece.key.startswith(WEIGHTS) and not may_differ:
                    digests[held.piece] = _on_host(digest(held.tensor), copy=False)
        return state, digests

    def _uploading(self) -> AbstractContextManager[None]:
        """An upload may take any time. It ends by itself if the store stays away."""
        return self._watchdog.long_task() if is_url(self._config.output_dir) else nullcontext()

    def _all_gather(self, value: Any) -> list[Any]:
        values = [None] * self._group.size()
        dist.all_gather_object(values, value, self._group)
        return values

    def _on_first_rank(self, own: Any, decide: Callable[[list[Any]], None]) -> None:
        """Give `decide` every rank's value, and raise its error on all ranks."""
        values: Any = [None] * self._group.size() if self._rank == 0 else None
        dist.gather_object(own, values, 0, self._group)
        verdict: list[Any] = [None]
        try:
            if self._rank == 0:
                with self._uploading():
                    decide(values)
        except (LightronError, OSError) as error:
            verdict = [str(error)]
        dist.broadcast_object_list(verdict, 0, self._group)
        if verdict[0]:
            raise LightronError(verdict[0])

    def _choose_writers(self, nodes: list[str]) -> list[int]:
        """For each rank, the rank on its machine that puts its part on disk."""
        limit = self._config.checkpoint.writers or len(nodes)
        seen: dict[str, list[int]] = {}
        writers = []
        for rank, node in enumerate(nodes):
            local = seen.setdefault(node, [])
            local.append(rank)
            writers.append(local[(len(local) - 1) % limit])
        return writers

    def _save(
        self,
        progress: dict[str, Any],
        state: dict[Piece, Tensor],
        digests: dict[Piece, Tensor],
        records: dict[str, bytes],
        spared: Collection[int],
    ) -> None:
        step = progress["step"]

        def begin(reports: list[Any]) -> None:
            _judge(reports)
            self._folder.upload(records)
            self._checkpoints.make_room(step)

        try:
            broken = [piece.key for piece, tensor in state.items() if not tensor.isfinite().all()]
            checksums = {piece: checksum(each) for piece, each in digests.items()}
            self._on_first_rank((broken, checksums), begin)
            self._write(step, state)
            state.clear()
            self._on_first_rank(self._hand_in(step), partial(self._publish, progress, spared))
        except LightronError as error:
            if self._rank == 0:
                shutil.rmtree(self._place.workplace(step), ignore_errors=True)
            self._all_gather(None)  # no rank may end the run before that is done
            raise LightronError(
                f"the checkpoint of step {step} was not saved in {self._checkpoints.path}: "
                f"{str(error).rstrip('.')}. Earlier checkpoints are untouched."
            ) from None

    def _write(self, step: int, own: dict[Piece, Tensor]) -> None:
        """A rank that may not write sends its pieces to its writer, who holds one at a time."""
        pieces: Pieces = {}
        sends = []
        relay = _Relay(self._group)
        writer = self._writers[self._rank]
        if writer == self._rank:
            pieces = {piece: partial(Tensor.contiguous, tensor) for piece, tensor in own.items()}
            senders = [r for r, to in enumerate(self._writers) if to == writer and r != writer]
            for rank in senders:
                listing: list[Any] = [None]
                dist.recv_object_list(listing, rank, self._group)
                pieces |= {
                    p: partial(relay.receive, p, rank, tag) for tag, p in enumerate(listing[0], 1)
                }
        else:
            dist.send_object_list([list(own)], writer, self._group)
            for tag, tensor in enumerate(own.values(), 1):
                sends.append(dist.isend(tensor.contiguous(), writer, self._group, tag))
        write_pieces(self._place.workplace(step), pieces, self._group, self._watchdog.note_work)
        for send in filter(None, sends):
            send.wait()

    def _hand_in(self, step: int) -> dict[str, Any] | str:
        """The sizes and checksums of this rank's files, or what went wrong with them."""
        try:
            with self._uploading():
                own = self._place.workplace(step).glob(f"__{self._rank}_*")
                files = {file.name: describe_file(file) for file in own}
                self._place.hand_in(step, list(files))
        except OSError as error:
            return f"rank {self._rank}: {error.strerror}"
        return files

    def _publish(
        self, progress: dict[str, Any], spared: Collection[int], written: list[Any]
    ) -> None:
        if failures := [each for each in written if isinstance(each, str)]:
            raise LightronError(failures[0])
        step = progress["step"]
        folder = self._place.workplace(step)
        for name, content in self.model_files.items():
            write_durably(folder / "model" / name, content)
        names = ".metadata", *(f"model/{name}" for name in self.model_files)
        files = {name: describe_file(folder / name) for name in names}
        if self._carried:
            files[CARRIED] = self._carry(folder / CARRIED)
        self._place.hand_in(step, list(files))
        files = {name: facts for each in (*written, files) for name, facts in each.items()}
        manifest = {
            "format": FORMAT,
            "lightron": __version__,
            **progress,
            **self._about,
            "layout": layout_of(self._trainer),
            "config": self._config.model_dump(mode="json"),
            "added": [entry.name for entry in self._trainer.ctx.ledger if entry.declaration.added],
            "files": files,
        }
        self._checkpoints.publish(step, manifest)
        if self._carried and not is_url(self._config.output_dir):
            self._last_carried = self._checkpoints.path / f"step-{step}" / CARRIED, files[CARRIED]
        with suppress(OSError, LightronError):  # this one is safe, and the next prunes again
            self._checkpoints.prune(self._config.checkpoint.keep, spared)

    def _carry(self, path: Path) -> dict[str, int]:
        """What training does not use never changes, so later checkpoints link to the same file."""
        with self._watchdog.long_task():
            if self._last_carried:
                earlier, facts = self._last_carried
                try:
                    path.hardlink_to(earlier)
                except OSError:
                    shutil.copyfile(earlier, path)
            else:
                write_safetensors(path, self._carried)
                facts = describe_file(path)
            sync(path)
        return facts


def _on_host(tensor: Tensor, copy: bool) -> Tensor:
    """A GPU's copy is only started. torch keeps its pinned buffer for the next save."""
    if tensor.is_cpu:
        return tensor.clone() if copy else tensor
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    return pinned.copy_(tensor, non_blocking=True)


class _Relay:
    def __init__(self, group: Any) -> None:
        self._group = group
        self._last = torch.empty(0)

    def receive(self, piece: Piece, rank: int, tag: int) -> Tensor:
        self._last.untyped_storage().resize_(0)  # it is on disk, but DCP keeps a reference
        self._last = torch.empty(piece.box.sizes, dtype=piece.dtype)
        dist.recv(self._last, rank, self._group, tag)
        return self._last


def _judge(reports: list[tuple[list[str], dict[Piece, int]]]) -> None:
    for rank, (broken, _) in enumerate(reports):
        if broken:
            raise LightronError(f"{broken[0]} is not finite on rank {rank}")
    for piece, (first, other) in drifted([checksums for _, checksums in reports]).items():
        raise LightronError(
            f"the copies of {piece.key.removeprefix(WEIGHTS)} on ranks {first} and {other} "
            "have drifted apart. Run `lightron verify`; if it passes, suspect the hardware"
        )
