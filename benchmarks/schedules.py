"""Each pipeline schedule's picture, and its idle share from its actions against the formula."""

from lightron_plugins.pp.schedules import SCHEDULES, V_SHAPED
from lightron_plugins.pp.timeline import DURATION, idle_share, start_times

# The bubble, in micro-batches, is (ranks - 1) divided by this.
_DIVISORS = {
    "gpipe": 1,
    "1f1b": 1,
    "interleaved": 2,
    "zero-bubble": 3,
    "zero-bubble-v": 6,
    "dualpipe-v": 6,
}
_LETTERS = {"F": "12345678", "B": "abcdefgh", "I": "abcdefgh", "W": "ABCDEFGH"}


def picture(name: str, ranks: int = 4, micro_batches: int = 8) -> str:
    per_rank = 2 if name in ("interleaved", *V_SHAPED) else 1
    stages = ranks * per_rank
    width = 2 // per_rank
    plans = SCHEDULES[name](ranks, stages, micro_batches)
    starts = start_times(plans, stages)
    bubble = (ranks - 1) / _DIVISORS[name]
    formula = bubble / (micro_batches + bubble)
    lines = [f"{name}: idle {idle_share(plans, stages):.1%}, by formula {formula:.1%}"]
    for plan in plans:
        line = ""
        for action in plan:
            cells = _LETTERS[action.kind][action.micro_batch] * DURATION[action.kind] * width
            line = line.ljust(starts[action] * width, ".") + cells
        lines.append(line.ljust(len(lines[1]) if lines[1:] else 0, "."))
    return "\n".join(lines)


if __name__ == "__main__":
    print("\n\n".join(map(picture, SCHEDULES)))
