"""Gradient steps on groups of parameters, with step sizes given at each update for sweeps."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax

from metaopt._utils import checks, plugins
from metaopt._utils.promotion import lenient_promotion
from metaopt.types import Array, BaseConfig, Idle, Params, Spec, State

Schedule = Literal["constant", "linear", "cosine"]
# A name in optax, a reference to a user's object, or from Python the object itself. That object
# is an optax transformation, or a function from the step size to one.
Method = Any
ADAM = "adam"


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptimiserConfig(BaseConfig):
    """What every learner's settings say of its optimiser.

    Attributes:
        optimiser: The name of an optax optimiser, or a function of yours from the learning rate to
            an optax transformation.
        transpose_recurrent_kernels: Show the optimiser recurrent kernels as [in, out], which sets
            Muon's scale. It is turned on except in a built-in experiment that was tuned without it.
        step_sizes: The names of the settings that decide a step size.
    """

    optimiser: Method = ADAM
    transpose_recurrent_kernels: bool = False

    step_sizes: ClassVar[str] = "learning_rate schedule"

    def make_optimiser(
        self, groups: Mapping[str, tuple[str, ...]], max_gradient_norm: float, epsilon: float = 1e-8
    ) -> "Optimiser":
        transposes = self.transpose_recurrent_kernels
        return Optimiser(groups, max_gradient_norm, epsilon, self.optimiser, transposes)

    def idle_settings(self, spec: Spec, swept: Collection[str]) -> Iterator[Idle]:
        if self.optimiser == ADAM:
            yield Idle("transpose_recurrent_kernels", "Adam treats every entry of a matrix alike")
        elif is_finished(self.optimiser):
            yield Idle(
                f"{self.step_sizes} auxiliary.learning_rate",
                "learner.optimiser is a finished transformation with a step size of its own, "
                "where it could be a function from the learning rate to one",
                refused=True,
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScheduledConfig(OptimiserConfig):
    """One step size, which follows a schedule, and one limit on the gradient's norm.

    Attributes:
        learning_rate, schedule: The step size, and its course. A decay reaches zero at `steps`.
        max_gradient_norm: The limit on the global norm of the gradient.
        averaging: The trained agent averages the parameters over about this share of the latest
            updates, which takes away most of their noise. Learning itself is not affected.
    """

    learning_rate: float
    schedule: Schedule = "constant"
    max_gradient_norm: float = 1.0
    averaging: float = 0.0

    def __post_init__(self) -> None:
        checks.positive(learning_rate=self.learning_rate, max_gradient_norm=self.max_gradient_norm)
        checks.fraction(averaging=self.averaging)


def annealed(schedule: Schedule, progress: Array) -> Array:
    """The factor on a step size, as `progress` goes from 0 to 1."""
    if schedule == "cosine":
        return 0.5 * (1 + jnp.cos(jnp.pi * progress))
    return 1 - progress if schedule == "linear" else jnp.ones_like(progress)


def interpolated(first: float, final: float | None, progress: Array) -> Array | float:
    """A setting that moves linearly to its `final` value, or stays where it has none."""
    return first if final is None else first + (final - first) * progress


def transformation_at(method: Method) -> Callable[[float | Array], optax.GradientTransformation]:
    """The function from a step size to the transformation that `learner.optimiser` names."""
    found = _resolve(method)
    if _is_transformation(found):
        return lambda _: optax.GradientTransformation(*found)
    wanted = (
        f"learner.optimiser {method!r} must be an optax transformation, or a function from the "
        "learning rate to one"
    )
    try:
        example = found(1.0)
    except TypeError as error:
        raise checks.UsageError(f"{wanted}: {error}.") from error
    if not _is_transformation(example):
        raise checks.UsageError(f"{wanted}, but it gave {example!r:.200}.")
    return found


def is_finished(method: Method) -> bool:
    """Whether it is a transformation already, which no step size can reach."""
    return _is_transformation(_resolve(method))


def _resolve(method: Method) -> Any:
    if not isinstance(method, str):
        return method
    if plugins.is_reference(method):
        return plugins.resolve(method)
    if hasattr(optax.contrib, method) and not hasattr(optax, method):
        raise checks.UsageError(f"Name the optimiser {method!r} as 'optax.contrib:{method}'.")
    functions = (name for name, x in vars(optax).items() if inspect.isfunction(x))
    checks.choice("optimiser", method, (name for name in functions if name[0] != "_"))
    return getattr(optax, method)


def _on_transposed_kernels(inner: optax.GradientTransformation) -> optax.GradientTransformation:
    def flip(path: tuple[Any, ...], leaf: Array) -> Array:
        name = jax.tree_util.keystr(path[-2:], simple=True, separator="/")
        return leaf.T if name in ("kernels/input", "kernels/hidden") else leaf

    flipped = functools.partial(jax.tree.map_with_path, flip)

    def update(gradients: Params, state: State, params: Params = None) -> tuple[Params, State]:
        updates, state = inner.update(flipped(gradients), state, flipped(params))
        return flipped(updates), state

    return optax.GradientTransformation(lambda params: inner.init(flipped(params)), update)


def _is_transformation(value: Any) -> bool:
    return isinstance(value, tuple) and len(value) == 2 and all(map(callable, value))


def _norm(flat: Array) -> Array:
    """A CPU reduces one number at a time, so most of the sum is made of whole vectors."""
    ends = [part * (len(flat) // 16) for part in range(1, 17)]
    *parts, rest = jnp.split(jax.lax.optimization_barrier(flat), ends)
    return jnp.sqrt(jnp.sum(sum(part * part for part in parts)) + (rest * rest).sum())


def _clipped(flat: Array, limit: float) -> Array:
    return flat * jnp.minimum(1.0, limit / _norm(flat))


class GradientStep(NamedTuple):
    """`norms` has the global norm of each group's gradient, before it was clipped."""

    params: Params
    state: State
    norms: dict[str, Array]


@dataclasses.dataclass(frozen=True)
class Optimiser:
    """Each group names top-level keys of the parameters, and is clipped by its own global norm.

    Keys in no group, such as a normaliser, are left alone. A key in two groups takes both steps.

    Attributes:
        epsilon: Of the default method, Adam.
    """

    groups: Mapping[str, tuple[str, ...]]
    max_gradient_norm: float
    epsilon: float = 1e-8
    method: Method = ADAM
    transpose_recurrent_kernels: bool = True

    def init(self, params: Params) -> State:
        transformation = self._transformation(1.0)
        return {group: transformation.init(self._members(group, params)) for group in self.groups}

    def apply_gradients(
        self, params: Params, gradients: Params, state: State, rates: Mapping[str, float | Array]
    ) -> tuple[Params, State]:
        """One step of every group down the same loss."""
        return self.apply_gradients_by_group(
            params, dict.fromkeys(self.groups, gradients), state, rates
        )[:2]

    def apply_gradients_by_group(
        self,
        params: Params,
        gradients: Mapping[str, Params],
        state: State,
        rates: Mapping[str, float | Array],
    ) -> GradientStep:
        """One step of every group, down the gradient that `gradients` gives for it."""
        params, state, norms = dict(params), dict(state), {}
        for group in self.groups:
            own, gradient = self._members(group, params), self._members(group, gradients[group])
            rate = jnp.asarray(rates[group], jnp.float32)
            with lenient_promotion():
                step, state[group] = self._transformation(rate).update(gradient, state[group], own)
            if self.method == ADAM:
                params |= jax.tree.map(jnp.subtract, own, optax.tree.scale(rate, step))
            else:
                params |= optax.apply_updates(own, step)
            flat = jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(gradient)])
            norms[group] = _norm(flat)  # As the clipping has it, so it costs nothing.
        return GradientStep(params, state, norms)

    def _transformation(self, rate: float | Array) -> optax.GradientTransformation:
        """Clipping, then the method. Adam's gives a direction, to which `rate` is yet to apply."""
        if self.method == ADAM:  # One flat vector is a few large operations, not many small ones.
            clip = optax.stateless(lambda flat, _: _clipped(flat, self.max_gradient_norm))
            return optax.flatten(optax.chain(clip, optax.scale_by_adam(eps=self.epsilon)))
        clip = optax.clip_by_global_norm(self.max_gradient_norm)
        chosen = optax.chain(clip, transformation_at(self.method)(rate))
        return _on_transposed_kernels(chosen) if self.transpose_recurrent_kernels else chosen

    def _members(self, group: str, tree: Params) -> Params:
        return {name: tree[name] for name in self.groups[group]}
