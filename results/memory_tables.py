"""The tables that show each memory, and each floating-point type, learning."""

from benchmarks.tables import markdown
from results.records import records
from results.tables import _number, _range, scores


def gaps() -> str:
    stacked, single = (
        {member.grid["network.memory"]: record for member, record in records(study)}
        for study in ("stacked_memories", "memories")
    )
    rows = [
        [f"`{name}`", _range(stacked.get(name)), _range(single.get(name))]
        for name in stacked | single
    ]
    return markdown(["Memory", "Two layers on `mess3`", "Alone on `bernoulli_uniform`"], rows)


def precision() -> str:
    found: dict[tuple[str, int], dict[str, str]] = {}
    for member, record in records("bfloat16"):
        experiment = member.experiment
        by_type = found.setdefault((experiment.name, experiment.steps), {})
        by_type[experiment.network.dtype] = _number(scores(record).mean())
    types = ["float32", "bfloat16"]
    rows = [
        [f"`{name}`", f"{steps:,}", *(by_type.get(dtype, "not run") for dtype in types)]
        for (name, steps), by_type in found.items()
    ]
    return markdown(["Experiment", "Steps", *types], rows)
