"""What is timed, beside what, and the ratio that we aim for."""

from pathlib import Path
from typing import Any, Literal, NamedTuple


class Entry(NamedTuple):
    """One contestant.

    Attributes:
        builder: `module.function` in `benchmarks.sides`, which is called with `arguments`.
        arrangement: `one` process with all cores, or a process `per_core`, as far as `seeds` go.
        rival: False for a peer that is only shown, and that the ratio leaves out.
        code: The checkout whose version runs, with its own flags. By default, this one.
    """

    label: str
    builder: str
    arguments: dict[str, Any]
    arrangement: Literal["one", "per_core"] = "one"
    rival: bool = True
    code: Path | None = None


class Workload(NamedTuple):
    target: float | None
    ours: Entry
    peers: tuple[Entry, ...]
    unit: str = "steps"


class RecurrentPpo(NamedTuple):
    """A minibatch is made of whole unrolls, as both peers require."""

    num_envs: int = 16
    unroll_length: int = 128
    minibatches: int = 4
    epochs: int = 4
    width: int = 64
    encoder_layers: int = 4

    def settings(self, task: str, critic_memory: bool) -> dict[str, Any]:
        network = {"width": self.width, "head_width": self.width, "activation": "relu"}
        network |= {"encoder_layers": self.encoder_layers, "critic_memory": critic_memory}
        network |= {"sees_action": False, "normalise_observations": False}
        learner = {
            "num_envs": self.num_envs,
            "unroll_length": self.unroll_length,
            "chunk_length": self.unroll_length,
            "minibatch_size": self.num_envs * self.unroll_length // self.minibatches,
            "epochs": self.epochs,
            "entropy_cost": 0.01,
        }
        return {"task": task, "network": network, "learner": learner}


RECURRENT_PPO = RecurrentPpo()
MATRIX_PRODUCT = Entry("matrix product", "matrix_products.product", {})


def workloads(on_accelerator: bool) -> dict[str, Workload]:
    def training(experiment: str, seeds: int, updates: int, **settings: Any) -> Entry:
        arguments = {"experiment": experiment, "seeds": seeds, "updates": updates}
        return Entry("metaopt", "ours.training", arguments | {"settings": settings})

    def per_core(label: str, builder: str, seeds: int) -> tuple[Entry, ...]:
        entries = (Entry(label, builder, {"seeds": seeds}, "per_core"),)
        # Processes take turns on a GPU, so there a single one may do better.
        alone = Entry(f"{label}, one process", builder, {"seeds": seeds})
        return (*entries, alone) if on_accelerator and builder.startswith("pytorch") else entries

    def rejax(label: str, batched: bool) -> Entry:
        return Entry(label, "rejax_ppo.pendulum", {"seeds": 8, "updates": 2, "batched": batched})

    def recurrent(task: str, peer: str) -> Workload:
        settings = RECURRENT_PPO.settings(task, critic_memory=peer == "memorax")
        arguments = {"task": task, "seeds": 8, "updates": 8}
        peers = tuple(
            Entry(f"{peer}, {how}", f"recurrent_peers.{peer}_ppo", arguments | {"batched": batched})
            for how, batched in (("vmap", True), ("seeds in turn", False))
        )
        return Workload(target(2.0), training("pendulum/ppo_gru", 8, 8, **settings), peers)

    def long_episodes(memory: str) -> Workload:
        def at(horizon: int) -> Entry:
            settings = {"env": {"horizon": horizon}, "network": {"memory": memory}}
            entry = training("bernoulli_uniform/fast", 2, 4096 // horizon, **settings)
            return entry._replace(label=f"horizon {horizon:,}")

        return Workload(target(0.91), at(1024), (at(64),))

    def target(on_cpu: float | None, on_gpu: float | None = None) -> float | None:
        return on_gpu if on_accelerator else on_cpu

    def stepping(backend: str, label: str = "metaopt") -> Entry:
        return Entry(label, "ours.stepping", mjx | {"backend": backend})

    native = {"env": {"backend": "native"}}  # The same physics as the peers', on any machine.
    cheetahs = {"batch": 64, "steps": 100}
    mjx = {"batch": 4096, "steps": 20} if on_accelerator else {"batch": 64, "steps": 20}
    table = {"largest_count": 100, "discount": 0.95}
    in_turn = () if on_accelerator else (rejax("rejax, seeds in turn", False),)
    return {
        "prediction": Workload(
            target(2.5, 15.0),
            training("bernoulli_uniform/paper", 10, 100),
            per_core("PyTorch", "pytorch.prediction", 10),
        ),
        "bandit": Workload(
            target(2.0),
            training("bandit_bernoulli_uniform/paper", 2, 200),
            per_core("PyTorch", "pytorch.bandit", 2),
        ),
        "ais": Workload(
            target(5.0),
            training("half_cheetah/ais", 2, 2, **native),
            per_core("sb3-contrib", "stable_baselines.recurrent_ppo", 2),
        ),
        "ppo": Workload(
            target(2.0),
            training("half_cheetah/ppo", 2, 8, learner={"minibatch_size": 512}, **native),
            per_core("Stable-Baselines3", "stable_baselines.ppo", 2),
        ),
        "pendulum": Workload(
            1.2, training("pendulum/ppo", 8, 4), (rejax("rejax, vmap", True), *in_turn)
        ),
        **{
            f"{name}_{peer}": recurrent(task, peer)
            for name, task in (("tiger", "tiger"), ("cartpole", "gymnax:CartPole-v1"))
            for peer in ("pobax", "memorax")
        },
        **{f"long_{memory}": long_episodes(memory) for memory in ("lstm", "gru", "ssm")},
        "gymnasium": Workload(
            target(2.0),
            training("gymnasium:CartPole-v1/ppo_discrete", 2, 8, network={"memory": "lstm"}),
            per_core("sb3-contrib", "cartpole.recurrent_ppo", 2),
        ),
        "native": Workload(
            target(0.8),
            Entry("metaopt", "ours.stepping", cheetahs | {"backend": "native"}),
            (
                Entry("mujoco.batch", "simulators.bare_batch", cheetahs),
                Entry("EnvPool", "simulators.env_pool", cheetahs, rival=False),
            ),
        ),
        "mjx": Workload(
            target(0.9), stepping("mjx"), (Entry("mjx.step", "simulators.bare_mjx", mjx),)
        ),
        "warp": Workload(target(None, 3.0), stepping("warp"), (stepping("mjx", "our `mjx`"),)),
        "gittins": Workload(
            target(10.0),
            Entry("metaopt", "ours.gittins_table", table),
            (Entry("NumPy", "calibration.gittins_table", table),),
            unit="tables",
        ),
    }
