"""Score every seed of a run on fresh episodes: on its own task, or on a changed one."""

from absl import flags

from metaopt._utils import hardware
from metaopt.cli.common import (
    Output,
    define_path,
    define_set,
    define_whole_number,
    parse_settings,
    required,
)
from metaopt.cli.fitting import define_fit_flags, fit_seeds, fit_settings


def define_flags(args: flags.FlagValues) -> None:
    define_path(args, "workdir", "The run folder, or the address of its copy.")
    episodes = "For each seed: by default up to 20,000, and 20 on a control task."
    define_whole_number(args, "episodes", episodes)
    define_whole_number(args, "step", "A snapshot's step, if not the latest.")
    define_path(args, "task", "Another task to evaluate on.")
    define_set(args, "--set=horizon=40 or --set=backend=mjx, for this evaluation's task")
    flags.DEFINE_bool("gymnasium", False, "Play in Gymnasium's own environment.", flag_values=args)
    define_path(args, "video", "An .mp4 file for the first seed's play.")
    define_path(args, "files", "A folder to which the run's own Python or data files have moved.")
    define_fit_flags(args)


def run(args: flags.FlagValues) -> Output:
    workdir, overrides = required(args, "workdir"), parse_settings(args.set)
    from metaopt._utils.keys import Purpose, key_for
    from metaopt.cli.results import as_text
    from metaopt.evaluation.scores import evaluate, task_to_play
    from metaopt.runs.run import Run

    hardware.use_all_cores()  # As `train` has them, whose stored programs then serve.
    trained, task = Run(workdir, files=args.files), args.task or None
    fits = {}
    if settings := fit_settings(args):  # First, as it may refuse the task.
        env = task_to_play(trained, task, overrides)
        fits = fit_seeds(trained, env, args.step, args.episodes, settings)
    result = evaluate(
        trained,
        episodes=args.episodes,
        step=args.step,
        task=task,
        overrides=overrides,
        gymnasium=args.gymnasium,
    )
    data, parts = result.to_json(), [as_text(result)]
    for entry in data["seeds"]:
        if fit := fits.get(entry["seed"]):
            entry["fit"] = fit.to_json()
            parts.append(f"What seed {entry['seed']} assumes:\n{fit}")
    if not args.video:
        return Output(data, "\n\n".join(parts))

    from metaopt.reports.video import write_video

    env = task_to_play(trained, task, overrides)
    key = key_for(trained.experiment.seed, Purpose.EVALUATE)
    write_video(env, trained.policy(step=args.step), key, args.video)
    return Output(data, "\n\n".join([*parts, f"Video: {args.video}"]))
