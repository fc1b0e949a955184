"""Certify each checkpoint of a run on a finite MDP."""

import logging
from typing import Any

from metaopt._utils import checks
from metaopt._utils.keys import Purpose, key_for
from metaopt.bayes.optimum import optimum_of
from metaopt.bounds import learned
from metaopt.runs.run import Run
from metaopt.types import Policy

FORMAT_VERSION = 1


def certify_run(
    run: Run, *, memories: int = learned.MEMORIES, episodes: int = learned.EPISODES
) -> dict[str, Any]:
    """Quantise and certify every snapshot of every seed. The result is plain data."""
    if (mdp := optimum_of(run.env).mdp) is None:
        raise checks.UsageError(
            f"Bounds need a run on a finite MDP (toy or finite_mdp), but {run.path} "
            f"was trained on {run.experiment.task}."
        )
    rows = []
    for seed in run.seeds:
        key = key_for(seed, Purpose.ANALYSE)
        for step in run.snapshot_steps or [run.steps]:  # `steps` explains an empty run.
            trained = run.policy(seed, step)
            # Without its seed and step, which are static, every snapshot shares one compilation.
            policy = Policy(trained.agent, trained.params)
            found = learned.certify_policy(mdp, policy, key, memories=memories, episodes=episodes)
            logging.getLogger(__name__).info("Certified seed %d at step %d.", seed, step)
            swept = {"swept": values} if (values := run.experiment.swept(seed)) else {}
            rows.append({"seed": seed, "step": step} | swept | _row(found))
    return {
        "format": FORMAT_VERSION,
        "experiment": run.experiment.name,
        "memories": memories,
        "episodes": episodes,
        "trivial_bound": found.certificate.trivial_bound,
        "checkpoints": rows,
    }


def _row(found: learned.PolicyCertificate) -> dict[str, Any]:
    return {
        "memories": found.memories,
        "bounds": {name: vars(bound) for name, bound in found.certificate.bounds.items()},
        "true_gap": found.certificate.true_gap,
        "quantised_actor_gap": found.quantised_actor_gap,
        "actor_gap": found.actor_gap.mean,
        "actor_gap_stderr": found.actor_gap.stderr,
        "actor_gap_upper": found.actor_gap.mean + found.actor_later_loss,
    }
