"""Show the AIS bounds of a finite MDP beside the true loss of value.

With --mdp, for `toy` or for the abstraction in a JSON or NPZ file. With --workdir, for the
quantised memory of each snapshot of a run; the plot and its data go to WORKDIR/certificate/.
"""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any

from absl import flags

from metaopt._utils.checks import UsageError
from metaopt.cli.common import Output, define_path, define_whole_number, number, table

if TYPE_CHECKING:
    from metaopt.bounds import Certificate, FiniteMDP

_COROLLARIES = {"tv": "3.6", "wasserstein": "3.7, corrected", "mmd": "3.8"}


def define_flags(args: flags.FlagValues) -> None:
    define_path(args, "mdp", "`toy`, or a JSON or NPZ file.")
    define_path(args, "workdir", "A run on a finite MDP.")
    define_whole_number(args, "memories", "With --workdir: the number of centroids.", default=16)
    define_whole_number(args, "episodes", "With --workdir: episodes per estimate.", default=1024)


def run(args: flags.FlagValues) -> Output:
    if bool(args.mdp) == bool(args.workdir):
        raise UsageError("Give either --mdp (`toy`, or a JSON or NPZ file) or --workdir (a run).")
    if args.workdir:
        return _run_folder(Path(args.workdir), args.memories, args.episodes)
    for name in ("memories", "episodes"):
        if args[name].present:
            raise UsageError(f"--{name} goes with --workdir, not with --mdp.")
    return _toy() if args.mdp == "toy" else _file(args.mdp)


def _file(path: str) -> Output:
    import numpy as np

    from metaopt.bounds import certify, load_problem

    problem = load_problem(path)
    certificate = certify(*problem)
    text = _describe(problem.mdp, certificate)
    if (problem.abstraction.update == np.arange(problem.mdp.states)[:, None]).all():
        text += "\nThe memory is the state itself. Add `features` or `update` to abstract it."
    return Output(dataclasses.asdict(certificate), text)


def _toy() -> Output:
    from metaopt.bounds import aggregation, certify, toy
    from metaopt.envs.finite.tabular import toy_mdp

    mdp = toy_mdp()
    best = toy.best_memoryless(mdp)
    best_gap = (mdp.optimal_values - best.values).max()
    machine = certify(mdp, toy.codebook_machine(mdp))
    memoryless = certify(mdp, aggregation(mdp, best.features))
    values = table(
        ["Value from state", *map(str, range(mdp.states))],
        [["optimal", *mdp.optimal_values], ["best memoryless", *best.values]],
    )
    sections = [
        f"The codebook machine, whose memory tracks the state\n{_describe(mdp, machine)}",
        f"The best two-state aggregation, features {best.features}\n{_describe(mdp, memoryless)}",
        f"By enumeration, the best policy on two memoryless features takes actions {best.actions}."
        f"\nIt loses {number(best_gap)}; the dynamic program need not find it.\n{values}",
    ]
    data = dataclasses.asdict(memoryless) | {
        "codebook": dataclasses.asdict(machine),
        "best_memoryless": best._asdict() | {"true_gap": best_gap},
        "optimal_values": mdp.optimal_values,
    }
    return Output(data, "\n\n".join(sections))


def _describe(mdp: "FiniteMDP", certificate: "Certificate") -> str:
    sizes = (
        f"{mdp.states} states, {mdp.actions} actions, {len(certificate.values)} memories, "
        f"{certificate.reachable_pairs} reachable pairs, discount {mdp.discount:.7g}"
    )
    rows: list[list[Any]] = []
    for name, found in certificate.bounds.items():
        numbers = found.epsilon, found.delta, found.kappa, certificate.true_gap, found.bound
        rows.append([f"{name} ({_COROLLARIES[name]})", *map(_figure, (*numbers, found.corollary))])
    header = ["metric (corollary)", "epsilon", "delta", "kappa", "true gap", "theorem", "corollary"]
    notes = [found.note for found in certificate.bounds.values() if found.note]
    return "\n".join([sizes, table(header, rows), _trivial(certificate.trivial_bound), *notes])


def _trivial(bound: float) -> str:
    return f"No policy loses more than span(r) / (1 - discount) = {bound:.6g}."


def _figure(value: float | None) -> str | None:
    """Significant digits, so that a small bound never shows as zero."""
    return None if value is None else f"{value:.6g}"


def _run_folder(workdir: Path, memories: int, episodes: int) -> Output:
    from metaopt.evaluation.certificates import certify_run
    from metaopt.reports.certificate import write_certificate
    from metaopt.runs.run import Run

    trained = Run(workdir)
    data = certify_run(trained, memories=memories, episodes=episodes)
    write_certificate(data, folder := trained.output_path / "certificate")
    rows = []
    for row in data["checkpoints"]:
        bounds = row["bounds"].values()
        numbers = (
            row["bounds"]["tv"]["epsilon"],
            *(found[key] for found in bounds for key in ("delta", "bound")),
            *(row[key] for key in ("true_gap", "quantised_actor_gap", "actor_gap")),
            row["actor_gap_stderr"],
        )
        rows.append([row["seed"], row["step"], row["memories"], *map(_figure, numbers)])
    header = ["seed", "step", "memories", "epsilon"]
    header += [f"{metric} {key}" for metric in ("tv", "w", "mmd") for key in ("delta", "bound")]
    header += ["true gap", "quantised", "actor", "stderr"]
    legend = (
        "true gap:  exact, of the dynamic program's policy. The bounds cover this policy alone.\n"
        "quantised: exact, of the trained actor run on the quantised memory.\n"
        f"actor:     estimated on {episodes:,} episodes, with its own memory, from its worst start."
    )
    later = max(row["actor_gap_upper"] - row["actor_gap"] for row in data["checkpoints"])
    legend += f"\n           After the simulated steps, it can lose at most {later:.3g} more."
    ending = _trivial(data["trivial_bound"]), f"The plot and its data are in {folder}."
    return Output(data, "\n".join([table(header, rows), "", legend, *ending]))
