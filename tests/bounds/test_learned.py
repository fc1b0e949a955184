import dataclasses
import importlib
import json
import types

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from metaopt._utils.checks import UsageError
from metaopt.bounds import Abstraction, value_losses
from metaopt.bounds.learned import certify_policy, quantise
from metaopt.cli.main import execute
from metaopt.envs.finite.tabular import Tabular, toy_mdp
from metaopt.types import Policy

pytestmark = pytest.mark.usefixtures("optimised")

MDP, KEY = toy_mdp(), jax.random.key(0)
TABLE = np.random.default_rng(0).dirichlet(np.ones(3), (4, 3)).astype(np.float32)


@dataclasses.dataclass(frozen=True)
class Recaller:
    """Remembers the state and the last action, and a fading trace that its decisions ignore."""

    def initial_memory(self):
        return {"state": jnp.zeros(4), "action": jnp.zeros(3), "trace": jnp.zeros(())}

    def observe(self, params, key, memory, percept):
        return {
            "state": jax.nn.one_hot(percept.observation, 4),
            "action": jax.nn.one_hot(percept.action, 3),
            "trace": 0.5 * memory["trace"] + params["trace"] * jnp.float32(percept.observation),
        }

    def decide(self, params, key, memory):
        probs = jnp.einsum("s,a,sab->b", memory["state"], memory["action"], params["table"])
        return distrax.Categorical(probs=probs)


def recaller(trace):
    return Policy(Recaller(), {"table": TABLE, "trace": np.float32(trace)})


def exact_losses():
    """The same agent as a finite machine, with the memory 3 · state + last action."""
    update = np.broadcast_to(np.arange(12).reshape(4, 3), (12, 4, 3))
    machine = Abstraction(first_memory=3 * np.arange(4), update=update)
    return value_losses(MDP, machine, TABLE.reshape(12, 3))


@pytest.mark.parametrize(("trace", "asked"), [(0.0, 50), (0.01, 12)])
def test_quantising_recovers_a_finite_machine_and_its_gap(trace, asked):
    found = certify_policy(MDP, recaller(trace), KEY, memories=asked, episodes=4096)
    assert found.memories == 12
    assert found.certificate.true_gap == found.certificate.bounds["tv"].bound == 0
    losses = exact_losses()
    assert found.quantised_actor_gap == pytest.approx(np.nanmax(losses), rel=1e-5)
    from_worst_start = losses[np.arange(4), 3 * np.arange(4)].max()
    assert abs(found.actor_gap.mean - from_worst_start) < 4 * found.actor_gap.stderr
    assert found.actor_gap.stderr < 0.01 * from_worst_start


def test_too_few_centroids_cost_value_within_the_bound():
    certificate = certify_policy(MDP, recaller(0), KEY, memories=2, episodes=4096).certificate
    assert 0 < certificate.true_gap <= min(found.bound for found in certificate.bounds.values())


def test_the_command_reports_every_checkpoint(tmp_path, monkeypatch):
    # A stand-in for a run, which reuses what the tests above compiled. Real runs are slow tests.
    run = types.SimpleNamespace(
        path=tmp_path,
        output_path=tmp_path,
        env=Tabular(MDP),
        experiment=types.SimpleNamespace(swept=lambda seed: {}, name="$odd$ \\name", task="hopper"),
        seeds=[3, 4],
        snapshot_steps=[0, 1000],
        policy=lambda seed, step: recaller(0),
    )
    importlib.import_module("metaopt.evaluation.certificates")  # Or it would keep the stand-in.
    monkeypatch.setattr("metaopt.runs.run.Run", lambda workdir: run)
    flags = [f"--workdir={tmp_path}", "--episodes=4096"]
    text = execute("bound", flags)
    rows = json.loads((tmp_path / "certificate/certificate.json").read_text())["checkpoints"]
    assert [(row["seed"], row["step"]) for row in rows] == [(3, 0), (3, 1000), (4, 0), (4, 1000)]
    assert rows[0]["quantised_actor_gap"] == pytest.approx(np.nanmax(exact_losses()), rel=1e-5)
    assert text.isascii() and f"{rows[-1]['actor_gap']:.6g}" in text
    assert (tmp_path / "certificate/certificate.png").read_bytes().startswith(b"\x89PNG")
    run.env = None
    with pytest.raises(UsageError, match="was trained on hopper"):
        execute("bound", flags)


def test_bad_requests():
    with pytest.raises(UsageError, match="memories must be"):
        quantise(MDP, recaller(0), KEY, 0)
    with pytest.raises(UsageError, match="not finite"):
        quantise(MDP, recaller(np.nan), KEY)
