"""One runner for every learner: it starts a run, resumes it, or gives it more seeds or steps."""

import contextlib
import dataclasses
import functools
import logging
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax

from metaopt._utils import checks, hardware
from metaopt._utils.checks import UsageError
from metaopt._utils.files import local_path
from metaopt.agents.size import AgentSize
from metaopt.bayes import solutions
from metaopt.config import catalogue, env_objects, idle_settings, task_settings
from metaopt.config.experiment import CHECKPOINT_SECONDS, Experiment
from metaopt.envs import rules
from metaopt.envs.host_calls import original_errors
from metaopt.runs import added_seeds, added_steps, folders, manifests, repair, resuming, user_files
from metaopt.runs.checkpoints import Checkpoint
from metaopt.runs.file_discovery import find_dependencies
from metaopt.runs.locks import InUse
from metaopt.runs.manifests import Manifest
from metaopt.runs.metric_log import Row
from metaopt.runs.run import Run, env_on
from metaopt.training import hosts, warm_start
from metaopt.training.loop import Plan, TrainingLoop, milestones
from metaopt.training.monitor import monitor_for
from metaopt.training.remote import RemoteCopy
from metaopt.training.seeds import SeedGroup
from metaopt.types import Environment, Params

_LOG = logging.getLogger(__name__)


def train(
    experiment: catalogue.ExperimentLike,
    workdir: str | os.PathLike[str],
    *,
    seeds: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    preset: str | None = None,
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
    env: Any = None,
    init: Run | str | os.PathLike[str] | None = None,
    callback: Callable[[Row], object] | None = None,
    harmless_edit: bool = False,
    remote: RemoteCopy | str | os.PathLike[str] | None = None,
) -> Run:
    """Train an experiment in `workdir`. The same call resumes it, or adds seeds or steps to it.

    If JAX has not started yet, it is given one CPU device per core.

    Args:
        experiment: A built-in name such as `bernoulli_uniform/fast`, or a TOML file.
        workdir: The run folder.
        seeds: How many consecutive seeds to train side by side.
        overrides: Settings by dotted path, as in `{"steps": 1e6, "network.width": 64}`.
        preset: `debug` shrinks the experiment to seconds. `seeds` and `overrides` win over it.
        checkpoint_seconds: The time between checkpoints, which has no effect on the results.
        env: An environment object, which takes the place of the experiment's task.
        init: Another run, or its folder, whose parameters this one starts from, seed by seed. Or
            the folder of an exported policy, from which every seed starts.
        callback: Gets each metric row, as a dict, once it is written. If it raises, the run is
            saved before the error goes on.
        harmless_edit: Train on although your own files were edited since the run began, as the
            edit changes no result. The run then takes copies of them as they are now.
        remote: An fsspec address, such as `gs://bucket/run`, that gets a copy of the run at each
            checkpoint. If that copy is further on than `workdir`, the run resumes from it.

    Returns:
        The run, with its metrics and its policies.

    Raises:
        UsageError: For a bad setting, or a folder that is in use or holds anything else.
        KeyboardInterrupt: After saving, on Ctrl-C or SIGTERM.

    Example:
        >>> run = metaopt.train("bernoulli_uniform/fast", "runs/coin", seeds=2, preset="debug")
        >>> policy = run.policy(seed=1)
    """
    with hosts.failing_together(), contextlib.ExitStack() as context, _plain_errors():
        checks.non_negative(checkpoint_seconds=checkpoint_seconds)
        if not (callback is None or callable(callback)):
            raise UsageError(f"callback must be a function of one metric row, got {callback!r}.")
        path = local_path(workdir)
        init = init.path if isinstance(init, Run) else init
        source = local_path(init) if init else None
        hardware.use_all_cores()
        changes = catalogue.with_seeds(overrides or {}, seeds)
        is_locked, manifest = hosts.on_leader(lambda: _lock_and_read(path, context))
        copy = None
        if remote is not None and hosts.is_leader():
            copy = remote if isinstance(remote, RemoteCopy) else RemoteCopy(remote, path)
        copied = hosts.on_leader(lambda: copy.open() if copy else None)
        if begun := manifest or copied:
            context.enter_context(rules.of_format(begun["first_format"]))
        if env is None:
            asked = catalogue.load_experiment(experiment, changes, preset)
        else:
            asked, env = catalogue.experiment_on(env, experiment, changes, preset)
        manifests.require_storable(asked)
        files = find_dependencies(asked, env)
        _require_one_experiment(asked, files)
        trainer = _Trainer(path, checkpoint_seconds, callback, files, harmless_edit, copy)
        locks = None if is_locked else context
        if copied:
            fetch = functools.partial(trainer.fetch, manifest, copied, asked, env, source, locks)
            manifest, locks = hosts.on_leader(fetch), None
        with copy.uploading() if copy else contextlib.nullcontext():
            if manifest:
                run = trainer.resume(manifest, asked, env, source)
            else:
                run = trainer.start(asked, env, source, locks)
    if env is not None:
        env_objects.remember(path, run.experiment, env)
    # Opened anew, it keeps to the files that it trained on, whatever is edited later.
    return Run(path) if files and hosts.is_leader() else run


def _lock_and_read(path: Path, locks: contextlib.ExitStack) -> tuple[bool, Manifest | None]:
    """Whether the folder is now locked, and its run. A new one is not made until it can start."""
    if folders.is_free(path):
        return False, None
    manifests.read(path)  # Refuses another program's folder before a lock touches it.
    locks.enter_context(folders.locked(path))
    return True, folders.stored_manifest(path)


def _require_one_experiment(
    asked: Experiment, files: Mapping[str, user_files.Dependencies]
) -> None:
    """Files are compared by content, as hosts may keep the same file in different places."""
    flat = asked.flat
    contents = {f"the content of {path}": needs.content for path, needs in files.items()}
    first, *others = hosts.gathered(flat | user_files.portable(flat, files) | contents)
    for process, other in enumerate(others, 1):
        for name in sorted(first.keys() | other.keys()):
            if first.get(name) != other.get(name):
                raise UsageError(
                    f"Every process must run the same experiment, but {name} is "
                    f"{first.get(name)!r} in process 0 and {other.get(name)!r} in {process}."
                )


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        with original_errors():
            yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise UsageError(
            "The device ran out of memory. Use a smaller batch, horizon or network, or fewer "
            f"seeds. ({str(error).splitlines()[0]})"
        ) from error


@dataclasses.dataclass(frozen=True)
class _Trainer:
    """Every process takes the same steps, and leaves all use of the folder to the leader."""

    path: Path
    checkpoint_seconds: float
    callback: Callable[[Row], object] | None
    files: Mapping[str, user_files.Dependencies]
    harmless_edit: bool
    copy: RemoteCopy | None

    def fetch(
        self,
        own: Manifest | None,
        copied: Manifest,
        asked: Experiment,
        env: Environment | None,
        source: Path | None,
        locks: contextlib.ExitStack | None,
    ) -> Manifest | None:
        """The folder's run, once it has caught up with its copy. Both must be the one asked for."""
        assert self.copy
        if own:
            self._earlier(own, asked, env)
            warm_start.same_origin(self.path, own, source)
        try:
            resuming.stored_experiment(self.path, copied, asked, env)
            warm_start.same_origin(self.path, copied, source)
        except resuming.ConfigError as error:
            raise self.copy.refusal(error.differences) from None
        edited = user_files.edits(copied["files"], self.files)
        if edited and not self.harmless_edit:
            raise self.copy.refusal(f"{edited[0]} was edited, which needs --harmless_edit")
        if locks:
            locks.enter_context(folders.locked(self.path))
            if folders.stored_manifest(self.path):
                raise InUse(f"Another process has just trained in {self.path}.")
        self.copy.catch_up(own, copied)
        return folders.stored_manifest(self.path)

    def _earlier(
        self, manifest: Manifest, asked: Experiment, env: Environment | None
    ) -> Experiment:
        earlier = resuming.stored_experiment(self.path, manifest, asked, env)
        if (edited := user_files.edits(manifest["files"], self.files)) and not self.harmless_edit:
            raise user_files.edit_error(self.path, edited)
        return earlier

    def start(
        self,
        asked: Experiment,
        env: Environment | None,
        source: Path | None,
        locks: contextlib.ExitStack | None,
    ) -> Run:
        """Train a new run. `locks` is to hold the folder's lock, unless that is held already."""
        env = asked.make_env() if env is None else env
        config = task_settings.for_new_run(asked, env)
        if hosts.is_leader():
            idle_settings.warn(config, env.spec)
        group = SeedGroup(config, env)
        origin = hosts.on_leader(lambda: warm_start.new_origin(source, config) if source else None)
        params = self._initial_params(origin, group)
        _compile(group)

        size = AgentSize.of(group.learner.agent, group.param_shapes)

        def create() -> Manifest:
            _LOG.info("The agent has %s.", size)
            if locks:
                locks.enter_context(folders.locked(self.path))
            manifest = manifests.new(config, env, origin) | {"size": dataclasses.asdict(size)}
            return folders.create(self.path, manifest, config, group.total_steps, self.files)

        run = Run.known(self.path, hosts.on_leader(create), config, env)
        return self._run_to_end(run, group, None, params)

    def resume(
        self,
        manifest: Manifest,
        asked: Experiment,
        env: Environment | None,
        source: Path | None,
    ) -> Run:
        """Go on with the folder's run, if it is the one that was asked for."""
        earlier = self._earlier(manifest, asked, env)
        task = env_on(manifest["backend"], earlier) if env is None else env
        env = solutions.carrying(task, hosts.on_leader(lambda: solutions.stored(task, self.path)))
        origin = hosts.on_leader(lambda: warm_start.same_origin(self.path, manifest, source))
        run = Run.known(self.path, manifest | {"init": origin}, earlier, env)
        if hosts.is_leader():
            _warn_on_resuming(run)
        config = dataclasses.replace(earlier, steps=asked.steps, seeds=asked.seeds)
        return self._continue(run, config)

    def _continue(self, run: Run, config: Experiment) -> Run:
        """`config` is the run's own, perhaps with more steps or seeds."""
        longer = config.steps > run.experiment.steps
        if longer:
            added_steps.require_no_schedule(self.path, run.env, run.experiment.steps, config)
        checkpoint = hosts.on_leader(lambda: repair.restore_checkpoint(run))
        if checkpoint is None and not hosts.on_leader(lambda: run.finished):
            return self._restart(run, config)
        if checkpoint is None and longer:
            raise UsageError(
                f"{self.path} has no checkpoint to go on from. To train on from its parameters, "
                f"use --init={self.path} with another --workdir."
            )
        finished = checkpoint is None or checkpoint.update == run.learner.updates
        if finished and config == run.experiment:
            _LOG.info("%s is already finished.", self.path)
            outdated = hosts.on_leader(
                lambda: user_files.is_outdated(self.path, run.manifest, config.flat, self.files)
            )
            return self._rewrite_manifest(run, config, run.total_steps) if outdated else run
        group = SeedGroup(config, run.env)
        if longer and checkpoint:
            added_steps.require_whole_replay(self.path, checkpoint.state, group.state_shapes)
        if longer or not finished:
            _compile(group, with_init=False)
        while run.experiment.seeds < config.seeds:
            run, checkpoint = self._add_seeds(run, checkpoint, config.seeds)
        run = self._rewrite_manifest(run, config, group.total_steps)
        if checkpoint is None or checkpoint.update == group.learner.updates:
            return run
        return self._run_to_end(run, group, checkpoint, None)

    def _restart(self, run: Run, config: Experiment) -> Run:
        group = SeedGroup(config, run.env)
        params = self._initial_params(run.manifest["init"], group)
        _compile(group)
        hosts.on_leader(lambda: repair.set_records_aside(run))
        run = self._rewrite_manifest(run, config, group.total_steps)
        return self._run_to_end(run, group, None, params)

    def _rewrite_manifest(self, run: Run, config: Experiment, total_steps: int) -> Run:
        """This also moves a run of an earlier format to the present one."""

        def write() -> Manifest:
            if config != run.experiment:
                folders.remove_results(self.path)
            return manifests.write(self.path, run.manifest, config, total_steps, self.files)

        return Run.known(self.path, hosts.on_leader(write), config, run.env)

    def _add_seeds(
        self, run: Run, checkpoint: Checkpoint | None, wanted: int
    ) -> tuple[Run, Checkpoint | None]:
        old = run.experiment
        seeds = hosts.on_leader(lambda: added_seeds.next_seeds(run, wanted))
        group = SeedGroup(dataclasses.replace(old, seed=seeds[0], seeds=len(seeds)), run.env)
        folder = added_seeds.folder_of(run, seeds)
        last = checkpoint.update if checkpoint else run.learner.updates
        if hosts.is_leader():
            _LOG.info("Adding seeds %s to %s to the run.", seeds[0], seeds[-1])
        params = self._initial_params(run.manifest["init"], group, skipped=old.seeds)
        _compile(group)
        run = self._rewrite_manifest(run, old, run.total_steps)
        plan = self._plan(run, last, *hosts.on_leader(lambda: added_seeds.milestones(run, last)))
        begun = hosts.on_leader(lambda: added_seeds.restore_checkpoint(folder, last))
        TrainingLoop(folder, group, dataclasses.replace(plan, catches_up=True)).train(begun, params)
        shapes = group.state_shapes
        merged = hosts.on_leader(lambda: added_seeds.merge_seeds(run, checkpoint, folder, shapes))
        grown = dataclasses.replace(old, seeds=old.seeds + len(seeds))
        run = self._rewrite_manifest(run, grown, run.total_steps)
        hosts.on_leader(lambda: shutil.rmtree(folder.parent))
        return run, merged

    def _run_to_end(
        self, run: Run, group: SeedGroup, checkpoint: Checkpoint | None, params: Params
    ) -> Run:
        updates = group.learner.updates
        plan = self._plan(run, updates, *milestones(updates, run.experiment.log))
        run.learner, run.param_shapes = group.learner, group.param_shapes
        TrainingLoop(self.path, group, plan).train(checkpoint, params)
        return run

    def _initial_params(
        self, origin: warm_start.Origin | None, group: SeedGroup, skipped: int = 0
    ) -> Params:
        if origin is None:
            return None
        return hosts.on_leader(lambda: warm_start.parameters(self.path, origin, group, skipped))

    def _plan(self, run: Run, last: int, rows_at: list[int], snapshots_at: set[int]) -> Plan:
        if hosts.is_leader():
            solutions.stored_optimum(run.env, self.path)
        return Plan(
            last=last,
            rows_at=rows_at,
            snapshots_at=snapshots_at,
            first_seed=run.experiment.seed,
            checkpoint_seconds=self.checkpoint_seconds,
            callback=self.callback,
            on_save=self.copy.save if self.copy else lambda: None,
        )


def _compile(group: SeedGroup, with_init: bool = True) -> None:
    if hosts.is_leader():
        _LOG.info("Compiling %s.", group.experiment.name)
    group.start_compiling(with_init)
    if group.is_reusable:  # The loop will find this program too.
        monitor_for(group, group.experiment.seed)
    group.check_memory()


def _warn_on_resuming(run: Run) -> None:
    config, stored = run.experiment, run.manifest.get("versions", {})
    idle_settings.warn(config, run.env.spec)
    task_settings.warn_of_kept(config, run.env)
    changed = [name for name, now in manifests.versions().items() if stored.get(name, now) != now]
    if changed and not run.finished:
        _LOG.warning(
            "%s changed version since this run began; its bits may differ.", ", ".join(changed)
        )
