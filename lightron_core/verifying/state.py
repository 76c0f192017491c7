"""What a save would refuse, or warn of, in the state that the ranks hold."""

import math
from collections import Counter

from lightron_core.checkpoint.copies import checksum, digest, drift_among, must_be_equal
from lightron_core.checkpoint.state import held_state
from lightron_core.engine.trainer import Trainer
from lightron_core.model.base import Model
from lightron_core.run.world import World


def fault_of_state(trainer: Trainer[Model], world: World) -> str | None:
    """All ranks call it, and get the same answer."""
    held = list(held_state(trainer))
    own = (
        [each.piece.key for each in held if not each.tensor.isfinite().all()],
        [each.piece for each in held if each.writer == world.rank],
        {h.piece: checksum(digest(h.tensor).cpu()) for h in held if must_be_equal(h, trainer.ctx)},
    )
    broken, written, checksums = zip(*world.gather(own), strict=True)
    for rank, keys in enumerate(broken):
        if keys:
            return f"{keys[0]} is not finite on rank {rank}"
    elements: Counter[tuple[str, int]] = Counter()
    for piece in {piece for pieces in written for piece in pieces}:
        elements[piece.key, math.prod(piece.shape)] += piece.box.numel
    for (key, whole), count in elements.items():
        if count != whole:
            return f"the ranks' parts of {key} have {count:,} elements, and it has {whole:,}"
    return drift_among(checksums)
