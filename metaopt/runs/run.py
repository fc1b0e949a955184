"""A run folder, opened for reading. It may be unfinished, or still being written."""

import contextlib
import functools
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
from flax import struct

from metaopt._utils import addresses, checks, programs
from metaopt._utils.checks import UsageError
from metaopt._utils.files import local_path
from metaopt.agents.size import AgentSize
from metaopt.bayes.solutions import with_stored
from metaopt.config import catalogue, env_objects
from metaopt.config.experiment import OBJECT_TASK, Experiment
from metaopt.envs import rules
from metaopt.envs.control.physics.backends import auto_means
from metaopt.envs.registry import make_env
from metaopt.runs import (
    checkpoints,
    file_copies,
    manifests,
    metric_log,
    named_arrays,
    snapshots,
    stores,
)
from metaopt.runs.manifests import Manifest
from metaopt.runs.metric_log import Row
from metaopt.runs.named_arrays import Named
from metaopt.types import Agent, Environment, Params, Policy, State

if TYPE_CHECKING:
    import pandas

_LOG = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]


class TrainedPolicy(Policy):
    """A policy from a run folder, with the task that it was trained on."""

    env: Environment = struct.field(pytree_node=False, default=None)

    def __repr__(self) -> str:
        agent, task = type(self.agent).__name__, type(self.env).__name__
        return f"<TrainedPolicy: {agent} with {self.parameter_count:,} parameters, on {task}>"


class Run:
    """A run folder: its settings, its metrics, and every seed's policy at each snapshot.

    Args:
        workdir: The folder, or the address of a copy that `remote` keeps, which is downloaded.
        env: The environment of a run that was trained on an object, which a folder cannot hold.
        files: A folder to which the user's own Python or data files have moved.

    Attributes:
        path: The folder. For an address, it is a temporary one.
        output_path: Where a report goes by default: `path`, or `NAME-report` for an address.
        manifest: The content of run.json.
        experiment: The settings. The user's files in them are as they were when the run began.

    Example:
        >>> run = metaopt.train("bernoulli_uniform/fast", "runs/coin", seeds=2, preset="debug")
        >>> run.to_frame().groupby("step")["gap"].median()
    """

    def __init__(
        self, workdir: PathLike, *, env: Any = None, files: PathLike | None = None
    ) -> None:
        is_remote = addresses.is_address(workdir)
        path = stores.downloaded(os.fspath(workdir)) if is_remote else local_path(workdir)
        self._open(path, manifests.read(path))
        if is_remote:
            self.output_path = Path(f"{path.name}-report")
        self._moved_to = None if files is None else local_path(files).resolve()
        # The metrics and parameters can be read even if the task's files are lost.
        with self._as_it_began(need_task=False) as experiment:
            self.experiment = experiment
        if env is not None:
            with rules.of_format(self.manifest["first_format"]):
                self.env = with_stored(make_env(env), path)

    @classmethod
    def known(
        cls, path: Path, manifest: Manifest, experiment: Experiment, env: Environment | None = None
    ) -> "Run":
        """For the runner, which has no need to read what it has just written."""
        run = cls.__new__(cls)
        run._open(path, manifest)
        run.experiment = run._given = experiment
        if env is not None:
            run.env = env
        return run

    def _open(self, path: Path, manifest: Manifest) -> None:
        self.path, self.manifest, self._folder = path, manifest, path.resolve()
        self.output_path = path
        self._given: Experiment | None = None
        self.metrics_path = path / metric_log.FILE
        self.snapshots_path = path / snapshots.FOLDER
        self._warned: set[str] = set()

    @contextlib.contextmanager
    def _as_it_began(self, *, need_task: bool) -> Iterator[Experiment]:
        """The experiment, within the rules of its format. A file may be edited at any time."""
        with contextlib.ExitStack() as context:
            context.enter_context(rules.of_format(self.manifest["first_format"]))
            if self._given:
                yield self._given
                return
            stored, workdir = file_copies.located(
                self._folder, self.manifest, self._moved_to, need_task
            )
            if workdir:
                context.enter_context(contextlib.chdir(workdir))
            yield Experiment.from_settings(catalogue.named_after_task(stored))

    def __repr__(self) -> str:
        reached = max(self.snapshot_steps, default=0)
        progress = "finished" if self.finished else f"at step {reached:,}"
        return (
            f"<Run {self.experiment.name} in {self.path}: {len(self.seeds)} seed(s) of "
            f"{self.total_steps:,} steps, {progress}>"
        )

    @functools.cached_property
    def env(self) -> Environment:
        """The task that it trained on, with its stored solution if it has one."""
        if self.experiment.task.startswith(OBJECT_TASK):
            recalled = env_objects.recall(self.path, self.experiment, self.manifest["spec"])
            return with_stored(recalled, self.path)
        try:
            return self.make_env()
        except UsageError as error:
            if self.manifest["backend"] in (None, "native"):
                raise
            with self._as_it_began(need_task=True) as experiment:
                chosen = {"backend": "native"} if "backend" in experiment.env else {}
                spec = env_on("native", experiment, **chosen).spec
            return env_objects.StandIn(
                spec,
                f"{self.path} trained on physics that cannot be used here. {error} To play on "
                "another back end, choose it, as with --set=env.backend=native.",
            )

    def make_env(self, **changes: Any) -> Environment:
        """The run's task with some options changed, on the physics that it trained on."""
        if isinstance(changes.get("path"), str):  # The task may be built in another folder.
            changes["path"] = str(local_path(changes["path"]).resolve())
        with self._as_it_began(need_task=True) as experiment:
            env = env_on(self.manifest["backend"], experiment, **changes)
        return with_stored(env, self.path)

    @functools.cached_property
    def learner(self) -> Any:
        return self._make_learner({})

    @functools.cached_property
    def agent(self) -> Agent:
        """The agent without parameters, which `params` holds."""
        return self.learner.agent

    def _make_learner(self, swept: dict[str, float]) -> Any:
        env = self.env
        with self._as_it_began(need_task=False) as experiment:
            return experiment.make_learner(env, swept=swept)

    @property
    def seeds(self) -> list[int]:
        """The seeds' numbers, in the order in which `params` stacks them."""
        return list(self.experiment.seed_numbers)

    @property
    def total_steps(self) -> int:
        """The environment steps per seed of the finished run."""
        return self.manifest["total_steps"]

    @property
    def snapshot_steps(self) -> list[int]:
        """The steps with parameters, from 0. An unfinished run's last is its newest checkpoint."""
        return list(self._sources())

    @property
    def steps(self) -> int:
        """The environment step of the latest stored parameters."""
        if not (steps := self.snapshot_steps):
            raise UsageError(f"{self.path} has no parameters yet: its run has only just started.")
        return steps[-1]

    @property
    def finished(self) -> bool:
        """Whether training has reached `total_steps`."""
        return self.total_steps in self._sources()

    def metrics(self) -> list[Row]:
        """The metric rows: one dict for each seed and logged step."""
        saved = self._of_own_seeds(checkpoints.saved_rows(self.path / checkpoints.FOLDER))
        stored = snapshots.find(self.path)
        rows = self._of_own_seeds(metric_log.read_rows(self.metrics_path))
        if lost := metric_log.missing(rows, saved):
            self._warn_once(f"{self.metrics_path} has lost rows, so the checkpoint's copy is used.")
            return sorted(rows + lost, key=metric_log.place)
        due = [step for step, path in stored.items() if snapshots.is_lasting(path)]
        if metric_log.has_holes(rows, self.seeds, due):
            self._warn_once(f"{self.metrics_path} has lost rows, which no checkpoint holds.")
        return rows

    def to_frame(self) -> "pandas.DataFrame":
        """The metric rows as a table, with a column for each swept setting too."""
        import pandas

        rows = [row | self.experiment.swept(row["seed"]) for row in self.metrics()]
        return pandas.DataFrame(rows, columns=None if rows else metric_log.INDEX)

    def params(self, step: int | None = None) -> Params:
        """Every seed's parameters, stacked as NumPy arrays, at a snapshot or the latest step."""
        arrays, shapes = self.named_params(step), self.param_shapes
        try:
            return named_arrays.from_named(arrays, shapes)
        except ValueError as error:
            raise UsageError(
                f"A snapshot in {self.snapshots_path} is damaged, or the agent's code or task has "
                f"changed: {error}."
            ) from error

    def named_params(self, step: int | None = None) -> Named:
        """`params` as a flat dict, which needs neither the task nor the learner."""
        step = self.steps if step is None else checks.whole("step", step)
        if (source := self._sources().get(step)) is None:
            raise UsageError(f"{self.path} has no step {step}. It has {self.snapshot_steps}.")
        if source.parent == self.snapshots_path:
            return snapshots.read(source, len(self.seeds))
        self._warn_once(
            f"{self.path} has lost its last snapshot, so the checkpoint is read instead."
        )
        try:
            return self.params_in(checkpoints.read(source.parent, int(source.name)))
        except UsageError:
            raise
        except (ValueError, FileNotFoundError) as error:
            raise UsageError(f"The checkpoint {source} is damaged too: {error}.") from error

    def params_in(self, checkpoint: checkpoints.Checkpoint) -> Named:
        """What the snapshot that goes with a checkpoint holds."""
        shapes = jax.eval_shape(self.learner.init, jax.random.key(0))
        by_seed: list[State] = [
            named_arrays.from_named({k: x[index, 0] for k, x in checkpoint.state.items()}, shapes)
            for index in range(len(self.seeds))
        ]
        params = [self._learner_of(s).params(x) for s, x in zip(self.seeds, by_seed, strict=True)]
        return named_arrays.to_named(jax.tree.map(lambda *x: jax.numpy.stack(x), *params))

    def policy(self, seed: int | None = None, step: int | None = None) -> TrainedPolicy:
        """One seed's policy, by default the first seed's at the latest step."""
        seed = self.seeds[0] if seed is None else checks.whole("seed", seed)
        if seed not in self.experiment.seed_numbers:
            raise UsageError(
                f"{self.path} has seeds {self.seeds[0]} to {self.seeds[-1]}, not {seed}."
            )
        params = self.params(step)
        return self._policy(seed, params)

    def policies(self, step: int | None = None) -> list[TrainedPolicy]:
        """Every seed's policy, by default at the latest step."""
        params = self.params(step)
        return [self._policy(seed, params) for seed in self.seeds]

    @property
    def size(self) -> AgentSize:
        """The number of an agent's parameters, and the size of its memory."""
        if stored := self.manifest.get("size"):  # Formats 1 and 2 have none.
            return AgentSize(**stored)
        return AgentSize.of(self.learner.agent, self.param_shapes)

    @functools.cached_property
    def param_shapes(self) -> Params:
        def trace() -> Params:
            return jax.eval_shape(lambda: self.learner.params(self.learner.init(jax.random.key(0))))

        shapes = programs.reused("params", self.learner, trace)
        return named_arrays.stacked(shapes, len(self.seeds))

    def _policy(self, seed: int, params: Params) -> TrainedPolicy:
        own = jax.device_put(jax.tree.map(lambda x: x[seed - self.experiment.seed], params))
        learner = self._learner_of(seed)
        return TrainedPolicy(
            self.agent if learner is self.learner else learner.agent, own, self.env
        )

    def _learner_of(self, seed: int) -> Any:
        """A swept setting of a user's learner may reach its agent."""
        if self.experiment.method.built_in or not self.experiment.sweep:
            return self.learner
        return self._make_learner(self.experiment.swept(seed))

    def _sources(self) -> dict[int, Path]:
        """The snapshots by step, and the newest checkpoint if its snapshot has been lost."""
        newest = checkpoints.saved_updates(self.path / checkpoints.FOLDER)[:1]
        found = snapshots.find(self.path)  # Listed second, as it is written first.
        if self.total_steps in found or not (rows := metric_log.read_rows(self.metrics_path)):
            return found
        last = rows[-1]
        step = last["step"] // last["update"] * newest[0] if newest and last["update"] else 0
        if step > max(found, default=0):
            return found | {step: self.path / checkpoints.FOLDER / str(newest[0])}
        if not newest and last["step"] == self.total_steps:
            self._warn_once(
                f"{self.path} has lost its last snapshot, so its results are of an earlier step."
            )
        return found

    def _of_own_seeds(self, rows: list[Row]) -> list[Row]:
        return [row for row in rows if row["seed"] in self.experiment.seed_numbers]

    def _warn_once(self, warning: str) -> None:
        if warning not in self._warned:
            self._warned.add(warning)
            _LOG.warning("%s", warning)


def env_on(backend: str | None, experiment: Experiment, /, **changes: Any) -> Environment:
    """A task on the physics back end that a run trained on, unless `changes` name another."""
    with auto_means(backend):
        return experiment.make_env(**changes)


def load(
    workdir: PathLike,
    seed: int | None = None,
    step: int | None = None,
    *,
    env: Any = None,
    files: PathLike | None = None,
) -> TrainedPolicy:
    """A trained agent with its parameters, which acts on raw observations.

    Args:
        workdir: A run folder, finished or not, or the address of its copy.
        seed: One of the run's seeds; by default the first.
        step: The environment step of a snapshot; by default the latest.
        env: The environment of a run that was trained on an object. Without it, the policy
            still acts, but its `env` has only a `spec`.
        files: A folder to which your own Python or data files have moved.

    Returns:
        A `Policy`, whose `env` is the task that it was trained on.

    Example:
        >>> policy = metaopt.load("runs/coin", seed=1)
        >>> metaopt.score(policy, policy.env).gap
    """
    return Run(workdir, env=env, files=files).policy(seed, step)
