"""All the seeds of a run as one compiled program, sharded over devices.

Every leaf of the state has the leading axes [slots, shards]. Slots are the seeds, padded to a
multiple of the devices. Off the devices, the padding is dropped.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from metaopt._utils import compiler, programs
from metaopt._utils.checks import UsageError
from metaopt._utils.hardware import memory_bytes
from metaopt._utils.keys import Purpose, key_for
from metaopt._utils.program_store import Program
from metaopt.config.experiment import Experiment
from metaopt.learners.base import Shards
from metaopt.runs import named_arrays
from metaopt.runs.metric_log import INDEX, MONITORED
from metaopt.training import hosts
from metaopt.types import Array, Environment, Metrics, Params, Policy, State

MAX_CHUNK = 1024
# The task counts by its content, and the seeds' numbers and swept values are arguments.
_NOT_IN_PROGRAMS = ("name", "task", "env", "seed", "sweep", "log")
_BY_SLOT, _BY_SHARD = PartitionSpec("seed"), PartitionSpec("seed", "batch")


class SeedGroup:
    """Runs `learner.step` for every seed, with keys from (seed, purpose, update) alone."""

    def __init__(
        self,
        experiment: Experiment,
        env: Environment,
        devices: Sequence[Any] | None = None,
        batch_seeds: bool | None = None,
    ) -> None:
        """`batch_seeds`: vmap a device's seeds, as on accelerators, or take them in turn."""
        self.experiment, self.env = experiment, env
        available = list(devices or jax.devices())
        across_batch = math.gcd(experiment.shards, len(available))
        across_seeds = len(available) // across_batch
        self._hosts = len({device.process_index for device in available})
        if self._hosts == 1:  # Across hosts, every process has to take part.
            across_seeds = min(across_seeds, experiment.seeds)
        grid = np.array(available[: across_seeds * across_batch]).reshape(
            across_seeds, across_batch
        )
        self.mesh = Mesh(grid, ("seed", "batch"))
        # Asked of every output, or XLA replicates an empty one, such as a bandit's observation.
        self._by_shard = NamedSharding(self.mesh, _BY_SHARD)
        self._slots = math.ceil(experiment.seeds / across_seeds) * across_seeds
        self._shards_per_device = experiment.shards // across_batch
        self._shards = Shards(
            experiment.shards, ("batch", "shard") if experiment.shards > 1 else ()
        )
        self._batch_seeds = available[0].platform != "cpu" if batch_seeds is None else batch_seeds

        self.learner = experiment.make_learner(env, self._shards)
        self.total_steps = self.learner.updates * self.learner.steps_per_update
        seeds = experiment.seed_numbers
        rates = _learning_rates(experiment)
        values = [rates | experiment.swept(seed) for seed in seeds]
        traced = {path: np.array([own[path] for own in values], np.float32) for path in values[0]}
        self._members = self._place((np.array(seeds, np.int32), traced), _BY_SLOT)
        # All that the programs depend on. What is traced can change without another compilation.
        fixed = {
            path: value
            for path, value in experiment.flat.items()
            if path not in traced and path.partition(".")[0] not in _NOT_IN_PROGRAMS
        }
        self._about = fixed, sorted(traced), env, grid.tolist(), self._batch_seeds

    @functools.cached_property
    def _traced_init(self) -> Any:
        program = self._sharded(self._init_seed, (_BY_SLOT,))
        return jax.jit(program, out_shardings=self._by_shard).trace(self._members)

    @functools.cached_property
    def _device_shapes(self) -> State:
        return programs.reused("state", self._about, lambda: self._traced_init.out_info)

    @functools.cached_property
    def _init(self) -> "Future[Program]":
        options = compiler.quick_options()
        return programs.compiling("init", self._about, lambda: self._traced_init.lower(), **options)

    @functools.cached_property
    def _advance(self) -> "Future[Program]":
        return programs.compiling("chunk", self._about, lambda: self.traced_chunk().lower())

    def traced_chunk(self) -> jax.stages.Traced:
        """The program that `advance` runs, before it is lowered for any platform."""
        state = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self._by_shard),
            self._device_shapes,
        )
        active = self._place(np.ones(1, bool), _BY_SLOT)
        program = self._sharded(self._advance_seed, (_BY_SHARD, _BY_SLOT, _BY_SLOT), 2)
        arguments = state, self._members, active, np.int32(0), np.int32(0)
        return jax.jit(program, donate_argnums=0, out_shardings=self._by_shard).trace(*arguments)

    @functools.cached_property
    def state_shapes(self) -> State:
        """The state off the devices, as shapes. Nothing is allocated or compiled."""
        return named_arrays.with_seeds(self._device_shapes, self.experiment.seeds)

    @functools.cached_property
    def _traced_params(self) -> Any:
        def one_seed(x: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(x.shape[2:], x.dtype)

        trace = jax.make_jaxpr(self.learner.params, return_shape=True)
        return trace(jax.tree.map(one_seed, self.state_shapes))

    @functools.cached_property
    def param_shapes(self) -> Params:
        """Those of what `params` returns."""
        return named_arrays.stacked(self._traced_params[1], self.experiment.seeds)

    @functools.cached_property
    def param_places(self) -> list[int] | None:
        """Which leaf of the state each parameter is, or None if the learner computes any."""
        program = self._traced_params[0].jaxpr
        inputs = {id(variable): place for place, variable in enumerate(program.invars)}
        if all(id(variable) in inputs for variable in program.outvars):
            return [inputs[id(variable)] for variable in program.outvars]
        return None

    @property
    def _gigabytes(self) -> float:
        device = jax.local_devices()[0]
        pools = self._hosts if device.platform == "cpu" else self.mesh.size
        return (memory_bytes(device) or math.inf) * pools / 1e9

    def start_compiling(self, with_init: bool) -> None:
        """Its programs compile side by side, unless the state alone cannot fit."""
        limit = self._gigabytes
        sizes = {
            jax.tree_util.keystr(path, simple=True, separator="."): x.size * x.dtype.itemsize / 1e9
            for path, x in jax.tree.leaves_with_path(self.state_shapes)
        }
        if 2 * sum(sizes.values()) > limit:
            largest = max(sizes, key=sizes.__getitem__)
            raise UsageError(
                f"The state of {self.experiment.seeds} seed(s) takes {sum(sizes.values()):,.1f} "
                f"GB, and training holds two copies, but there are {limit:,.1f} GB of memory. "
                f"Its largest part is {largest}, at {sizes[largest]:,.1f} GB."
            )
        _ = self._advance, with_init and self._init

    def check_memory(self) -> None:
        """Refuse a run whose compiled update cannot fit."""
        limit = self._gigabytes
        if (usage := self._advance.result().compiled.memory_analysis()) is None:
            return
        held = usage.argument_size_in_bytes + usage.output_size_in_bytes - usage.alias_size_in_bytes
        exchanged = hosts.EXCHANGE_BYTES if self._hosts > 1 else 0
        working = usage.temp_size_in_bytes * self.mesh.size / 1e9
        needed = working + (held + exchanged) * self.mesh.size / 1e9
        if needed > limit:
            raise UsageError(
                f"An update needs {needed:,.1f} GB on {self.mesh.size} device(s), of which "
                f"{working:,.1f} GB are activations, but there are {limit:,.1f} GB of memory. "
                "Use a smaller batch, horizon or network, or fewer seeds."
            )

    def init(self) -> State:
        return self._init.result().compiled(self._members)

    def advance(
        self, state: State, start: int, count: int, alive: np.ndarray
    ) -> tuple[State, dict[str, np.ndarray]]:
        """Run updates `start` to `start + count` of the seeds that are `alive`, consuming `state`.

        Returns:
            The state, and for each metric [seeds, count, 2]: every update's total and weight,
            or [seeds, count, 1] for a tally.
        """
        active = self._place(np.append(alive, np.zeros(self._slots - len(alive), bool)), _BY_SLOT)
        chunk = self._advance.result().compiled
        state, rows = chunk(state, self._members, active, np.int32(start), np.int32(count))
        return state, {name: x[:, :, :count].sum(1) for name, x in self.fetch(rows).items()}

    def fetch(self, tree: Any) -> Any:
        """On the host, without the padding, and with random keys as their bits."""
        return jax.tree.map(lambda x: x[: self.experiment.seeds], hosts.to_host(tree))

    def params(self, state: State) -> Params:
        """Each seed's parameters, on the host."""
        if self.param_places is None:
            params = self._computed_params(state, self._members)
        else:
            leaves = jax.tree.leaves(state)
            structure = jax.tree.structure(self.param_shapes)
            params = jax.tree.unflatten(structure, [leaves[place] for place in self.param_places])
        return jax.tree.map(lambda x: x[:, 0], self.fetch(params))

    @functools.cached_property
    def _computed_params(self) -> Callable:
        def per_seed(state: State, member: tuple[Array, dict]) -> Params:
            learner = self.experiment.make_learner(self.env, self._shards, member[1])
            return self._over_shards(learner.params, state)

        program = self._sharded(per_seed, (_BY_SHARD, _BY_SLOT))
        return programs.Jitted(program, about=("params", self._about))

    @property
    def is_reusable(self) -> bool:
        """Whether an equal group would find the programs of this one."""
        return programs.is_reusable(self._about)

    def for_each_policy(
        self, measure: Callable[[Any, Policy], Array], tool: Any, shapes: Params
    ) -> Callable[[Params], np.ndarray]:
        """`measure(tool, policy)` for all seeds in one call, as a function of their parameters."""

        def per_seed(params: Params, member: tuple[Array, dict], tool: Any) -> Array:
            agent = self.experiment.make_learner(self.env, self._shards, member[1]).agent
            return measure(tool, Policy(agent, params))[None]

        sharded = self._sharded(per_seed, (_BY_SLOT, _BY_SLOT), 1)
        program = programs.Jitted(sharded, about=(measure, self._about), **compiler.quick_options())

        def arguments(params: Params) -> tuple[Any, ...]:
            return self._place(params, _BY_SLOT), self._members, tool

        if self.is_reusable:
            program.start(*arguments(jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)))
        return lambda params: self.fetch(program(*arguments(params)))[:, 0]

    def restore(self, host_state: State) -> State:
        return self._place(host_state, _BY_SHARD)

    def _place(self, tree: Any, spec: PartitionSpec) -> Any:
        def place(x: Any) -> Array:
            if named_arrays.is_key(x):
                bits = place(np.asarray(jax.random.key_data(x)))
                return jax.random.wrap_key_data(bits, dtype=x.dtype)
            padded = x[np.minimum(np.arange(self._slots), len(x) - 1)]
            sharding = NamedSharding(self.mesh, spec)
            return jax.make_array_from_callback(padded.shape, sharding, padded.__getitem__)

        return jax.tree.map(place, tree)

    def _sharded(self, per_seed: Callable, specs: tuple, shared: int = 0) -> Callable:
        """Map `per_seed` over the slots of its first arguments; the last `shared` have none."""

        def per_device(*args: Any) -> Any:
            def one(own: tuple) -> Any:
                return per_seed(*own, *args[len(specs) :])

            own = args[: len(specs)]
            return jax.vmap(one)(own) if self._batch_seeds else jax.lax.map(one, own)

        return _shard_map(per_device, self.mesh, specs + (PartitionSpec(),) * shared)

    def _over_shards(self, function: Callable, *args: Any) -> Any:
        if self._shards.axes:
            return jax.vmap(function, axis_name="shard", axis_size=self._shards_per_device)(*args)
        result = function(*jax.tree.map(lambda x: x[0], args))
        return jax.tree.map(lambda x: jnp.asarray(x)[None], result)

    def _init_seed(self, member: tuple[Array, dict]) -> State:
        seed, swept = member
        learner = self.experiment.make_learner(self.env, self._shards, swept)
        state = self._over_shards(lambda: learner.init(key_for(seed, Purpose.INIT)))
        return jax.tree.map(_strongly_typed, state)

    def _advance_seed(
        self, state: State, member: tuple[Array, dict], active: Array, start: Array, count: Array
    ) -> tuple[State, dict[str, Array]]:
        seed, swept = member
        learner = self.experiment.make_learner(self.env, self._shards, swept)
        run_key = key_for(seed, Purpose.TRAIN)
        if not self._batch_seeds:  # Padding and diverged seeds then cost nothing.
            count = jnp.where(active, count, 0)

        @jax.jit  # So that finding the metrics' shapes does not trace the step twice.
        def step(update: Array, state: State) -> tuple[State, dict[str, Array]]:
            state, metrics = learner.step(jax.random.fold_in(run_key, update), state)
            return state, _as_rows(metrics)

        def run(state: State) -> tuple[State, dict[str, Array]]:
            def body(i: Array, carry: tuple[State, dict]) -> tuple[State, dict]:
                state, row = step(start + i, carry[0])
                return state, {name: rows.at[i].set(row[name]) for name, rows in carry[1].items()}

            shapes = step.eval_shape(start, state)[1]
            rows = {name: jnp.zeros((MAX_CHUNK, *x.shape)) for name, x in shapes.items()}
            return jax.lax.fori_loop(0, count, body, (state, rows))

        return self._over_shards(run, state)


def _learning_rates(experiment: Experiment) -> dict[str, float]:
    """Those of the built-in learners and losses. A user's own may need a Python number."""
    methods = {"learner": experiment.method, "auxiliary": experiment.auxiliary_method}
    sections = tuple(f"{name}." for name, x in methods.items() if x and x.built_in)
    return {
        path: value
        for path, value in experiment.flat.items()
        if experiment.method.built_in
        and path.startswith(sections)
        and path.endswith("learning_rate")
    }


def _shard_map(per_device: Callable, mesh: Mesh, specs: tuple) -> Callable:
    """Empty arrays, such as a bandit's observation, are made anew on each device.

    The compiler of jaxlib 0.11.2 crashes if one is passed in.
    """

    def remade(spec: PartitionSpec, whole: Any, part: Any) -> Any:
        if np.size(whole):
            return part
        return jnp.zeros(NamedSharding(mesh, spec).shard_shape(whole.shape), whole.dtype)

    def program(*args: Any) -> Any:
        def on_device(*parts: Any) -> Any:
            fillers = (functools.partial(remade, spec) for spec in specs)
            return per_device(*map(jax.tree.map, fillers, args, parts))

        sharded = jax.shard_map(
            on_device, mesh=mesh, in_specs=specs, out_specs=_BY_SHARD, check_vma=False
        )
        return sharded(*jax.tree.map(lambda x: x if np.size(x) else None, args))

    return program


def _strongly_typed(x: Array) -> Array:
    """A weak type in the first state would not match the state that a chunk returns."""
    return x if named_arrays.is_key(x) else jax.lax.convert_element_type(x, x.dtype)


def _as_rows(metrics: Metrics, prefix: str = "") -> dict[str, Array]:
    """Each metric as (total, weight), or as (total,) for a count. An array gives its mean."""
    if not isinstance(metrics, Mapping):
        raise UsageError("A learner's step must return its state and a dict of metrics.")
    rows = {}
    for key, value in metrics.items():
        name = f"{prefix}{key}"
        if isinstance(value, Mapping):
            rows |= _as_rows(dict(value), f"{name}/")
            continue
        parts = map(jnp.sum, value) if isinstance(value, tuple) else (jnp.mean(value), 1)
        reserved = name in (*INDEX, *MONITORED, "nan")
        rows[f"learner/{name}" if reserved else name] = jnp.array(tuple(parts), jnp.float32)
    return rows


def finite_seeds(params: Params, seeds: int) -> np.ndarray:
    """Which seeds of stacked parameters are free of NaN and infinity."""
    finite = np.ones(seeds, bool)
    for x in jax.tree.leaves(params):
        finite &= np.isfinite(x).all(axis=tuple(range(1, x.ndim)))
    return finite
