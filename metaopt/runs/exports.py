"""An exported policy: a folder that plain JAX and Orbax read, and that `--init` starts from."""

import dataclasses
import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

from metaopt._utils import checks
from metaopt._utils.checks import UsageError
from metaopt._utils.files import PARTIAL_SUFFIX, local_path, to_json, write_atomically
from metaopt.runs import manifests, named_arrays
from metaopt.runs.named_arrays import Named
from metaopt.runs.run import PathLike, Run
from metaopt.spaces import Space

FORMAT_VERSION = 1
FILE, PROGRAM, PARAMS = "policy.json", "policy.stablehlo", "params"
_KIND = "metaopt policy"


def export(
    run: Run | PathLike,
    output: PathLike,
    *,
    seed: int | None = None,
    step: int | None = None,
    files: PathLike | None = None,
) -> dict[str, Any]:
    """Write one seed's policy for use without metaopt, as `metaopt export` does.

    Each array of `memory` and `percept` has the batch as its first axis, and holds raw values.
    Where `percept["first"]` is true, the program empties that row's memory and ignores its action
    and reward. On a prediction task the observation is the last outcome, followed by any inputs,
    and the action stays zero. A bandit's observation has the shape [batch, 0].

    `decision["action"]` is a sample and `decision["mode"]` the most likely action, both clipped to
    the range. The other entries are the parameters of the `distribution`: `probs` and `logits` for
    `Bernoulli` and `Categorical`, `loc` and `scale` for `Normal`, `shape` and `scale` for `Lomax`,
    `best` and `drawn` for `Choice`, and for `Gaussian` a `loc` and the triangular `whitener` W that
    makes W(x − loc) standard normal.

    Args:
        run: A run, or its folder.
        output: The folder that gets `params/` (Orbax), `policy.stablehlo` (`jax.export`) and
            `policy.json`. An earlier export there is replaced.
        seed: One of the run's seeds; by default the first.
        step: The environment step of a snapshot; by default the latest.
        files: For a folder whose own Python or data files have moved: where they are now.

    Returns:
        The content of `policy.json`, which describes the program's inputs and outputs.

    Example:
        >>> metaopt.export("runs/coin", "coin_policy", seed=1)["distribution"]
        'Bernoulli'
    """
    from metaopt.agents import portable  # distrax loads slowly.

    folder = local_path(output)
    _check_replaceable(folder)
    run = run if isinstance(run, Run) else Run(run, files=files)
    seed = run.seeds[0] if seed is None else checks.whole("seed", seed)
    step = run.steps if step is None else checks.whole("step", step)
    policy, spec = run.policy(seed, step), run.env.spec
    params = portable.nested(policy.params)
    if not all(np.isfinite(x).all() for x in jax.tree.leaves(params)):
        raise UsageError(f"Seed {seed} has turned NaN. Choose another with --seed or --step.")
    program = portable.PortableStep(policy, spec)
    exported = program.exported()
    (_, key, memory, percept), _ = jax.tree.unflatten(
        exported.in_tree, map(_array, exported.in_avals)
    )
    _, decision = jax.tree.unflatten(exported.out_tree, map(_array, exported.out_avals))
    description = {
        "format": FORMAT_VERSION,
        "kind": _KIND,
        "call": "memory, decision = step(params, key, memory, percept)",
        "platforms": exported.platforms,
        "key": key,
        "memory": memory,
        "percept": percept,
        "decision": decision,
        "distribution": program.distribution,
        "predicts": spec.forecast is not None,
        "inputs": spec.inputs,
        "observation": _space(spec.observation),
        "action": _space(spec.action),
        "horizon": spec.horizon,
        "name": run.experiment.name,
        "seed": seed,
        "step": step,
        "experiment": run.manifest["experiment"],
        "versions": manifests.versions(),
    }
    text = to_json(description, indent=2) + "\n"
    _write(folder, text, params, bytes(exported.serialize()))
    return json.loads(text)


def _array(value: Any) -> dict[str, Any]:
    shape = [size if isinstance(size, int) else str(size) for size in value.shape]
    return {"shape": shape, "dtype": value.dtype.name}


def _space(space: Space) -> dict[str, Any]:
    return {"kind": type(space).__name__} | dataclasses.asdict(space)


def _check_replaceable(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file, not a folder.")
    for path in () if _description(folder) else (folder / x for x in (FILE, PROGRAM, PARAMS)):
        if os.path.lexists(path):
            raise UsageError(
                f"This would replace {path}, which is no part of an export. Move it, or choose "
                "another --output."
            )


def _write(folder: Path, description: str, params: dict[str, Any], program: bytes) -> None:
    """The program goes first and comes back last, so it never lies beside other parameters."""
    import orbax.checkpoint as ocp

    # Saved elsewhere first, since Orbax damages what it saves under a path with `[` in it.
    with tempfile.TemporaryDirectory() as scratch:
        saved, staged = Path(scratch).resolve() / PARAMS, folder / f".{PARAMS}{PARTIAL_SUFFIX}"
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(saved, params)
        shutil.rmtree(staged, ignore_errors=True)
        shutil.copytree(saved, staged)
    (folder / PROGRAM).unlink(missing_ok=True)
    shutil.rmtree(folder / PARAMS, ignore_errors=True)
    write_atomically(folder / FILE, description)
    staged.rename(folder / PARAMS)
    write_atomically(folder / PROGRAM, program)


def _description(folder: Path) -> dict[str, Any] | None:
    try:
        found = json.loads((folder / FILE).read_bytes())
    except (OSError, ValueError):
        return None
    return found if isinstance(found, dict) and found.get("kind") == _KIND else None


def is_export(folder: Path) -> bool:
    """A run folder that also holds an export counts as the run."""
    has_parts = (folder / FILE).exists() or (folder / PROGRAM).exists()
    return has_parts and not (folder / manifests.FILE).exists()


def read(folder: Path) -> tuple[dict[str, Any], Named]:
    """An export's description, and its parameters under the names that a snapshot gives them."""
    import orbax.checkpoint as ocp

    from metaopt.agents.portable import LONE_ARRAY

    description = _description(folder)
    if not description or not {"format", "name", "seed", "step", "experiment"} <= set(description):
        raise UsageError(f"{folder / FILE} is missing or damaged. Export the policy again.")
    if description["format"] > FORMAT_VERSION:
        raise UsageError(
            f"{folder} has format {description['format']}, and this metaopt reads up to "
            f"{FORMAT_VERSION}. Upgrade metaopt."
        )
    try:
        with ocp.PyTreeCheckpointer() as checkpointer:
            params = checkpointer.restore((folder / PARAMS).resolve())
    except Exception as error:  # Orbax and TensorStore raise errors of many kinds.
        raise UsageError(f"{folder / PARAMS} is missing or damaged: {error!s:.300}") from error
    return description, named_arrays.to_named(params.get(LONE_ARRAY, params))
