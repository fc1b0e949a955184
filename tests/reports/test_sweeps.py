import numpy as np

from metaopt.analysis.measures import Measure
from metaopt.cli.results import as_text
from metaopt.evaluation.results import STAGES, SeedEntry
from metaopt.reports.findings import Findings
from metaopt.reports.scores import headline
from metaopt.reports.sections.convergence import Convergence, Snapshots

VALUES = {0: 1.0, 1: 100.0, 2: 3.0, 3: 300.0}
PATHS = ["probe.shuffled", *(p for s in STAGES for p in (f"probe.{s}", f"{s}.behaviour"))]
FOLLOWED = Snapshots([1], {s: np.full((1, 1), x) for s, x in VALUES.items()}, None, is_sweep=True)
SWEEP = Findings(
    experiment="coin",
    task="coin",
    steps=1,
    total_steps=1,
    episodes=10,
    measure=Measure(name="gap", unit="nats", discounted=False, greedy=False),
    optimum="exact",
    compared_with="optimal",
    details={Convergence: FOLLOWED},
    seeds=[
        SeedEntry(
            seed=seed,
            value=value,
            stderr=0.1,
            swept={"learner.learning_rate": (0.1, 0.5)[seed % 2]},
            analyses=dict.fromkeys(PATHS, value),
        )
        for seed, value in VALUES.items()
    ],
)


def test_the_json_has_a_summary_for_each_value_and_none_across_them():
    data = SWEEP.to_json()
    assert data["final"] is data["probe"] is data["spread"]["final"] is SWEEP.probe is None
    parts = data["sweep"]
    assert [(p["learner.learning_rate"], p["seeds"]) for p in parts] == [
        (0.1, [0, 2]),
        (0.5, [1, 3]),
    ]
    for part, median in zip(parts, (2, 200), strict=True):
        assert part["final"]["behaviour"] == part["probe"]["final"] == median
        assert part["convergence"]["dissimilarity"] == median


def test_every_text_has_a_summary_for_each_value():
    rows = [line.split() for line in as_text(SWEEP).splitlines() if line.startswith("mean")]
    assert [(float(row[1]), row[2][-3:]) for row in rows] == [(2, "0.1"), (200, "0.5")]
    assert "rate=0.1 is 2 nats" in headline(SWEEP) and "rate=0.5 is 200 nats" in headline(SWEEP)
    assert "2, median of 2 seeds with learner.learning_rate=0.1; 200," in repr(SWEEP)
