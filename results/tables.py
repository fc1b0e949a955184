"""The manual's tables of results, as Markdown."""

from collections.abc import Sequence

import numpy as np
from scipy import stats

from benchmarks.tables import markdown
from metaopt.evaluation.results import STAGES
from metaopt.reports.sections.structure import PAPER_EXPLAINED_VARIANCE
from metaopt.training.study import Member, load_study
from results.records import Record, records

# PPO's returns at 1e6 steps: CleanRL's benchmark (v4), OpenAI Baselines (v2), and the best point
# of training in Tianshou's benchmark (v3).
PUBLISHED_RETURNS = {
    "half_cheetah": (1443, 1669, 5784),
    "hopper": (2383, 2316, 2609),
    "walker2d": (2288, 3425, 3589),
    "ant": (None, None, 3258),
    "humanoid": (716, None, 787),
    "swimmer": (None, 111, 67),
}
_NOT_RUN = "not run"


def scores(record: Record, suffix: str = "") -> np.ndarray:
    results = record["results"]
    return np.array([seed[results["measure"] + suffix] for seed in results["seeds"]], float)


def _number(value: float) -> str:
    text = f"{value:,.0f}" if abs(value) >= 10 else f"{value:#.2g}"
    return text.replace("-", "−")


def _range(record: Record | None) -> str:
    if record is None:
        return _NOT_RUN
    values = scores(record)
    return f"**{_number(np.median(values))}** ({_number(values.min())}–{_number(values.max())})"


def _mean_and_seeds(record: Record | None) -> str:
    if record is None:
        return _NOT_RUN
    values = scores(record)
    each = f" ({'; '.join(map(_number, values))})" if len(values) > 1 else ""
    return f"**{_number(values.mean())}**{each}"


def _by_name(study: str) -> dict[str, Record]:
    """By experiment, and by label too where a run has one of its own."""
    return {_title(member).replace("`", ""): record for member, record in records(study)}


def prediction_gaps() -> str:
    fast, paper, rows = _by_name("all_tasks"), _by_name("prediction_paper"), []
    for name, record in fast.items():
        if not name.startswith("bandit"):
            task, results = record["results"]["task"], record["results"]
            error = _number(scores(record, "_stderr").max())
            prior = _number(results["references"]["prior"]["gap"])
            rows.append(
                [f"`{task}`", _range(record), error, _range(paper.get(f"{task}/paper")), prior]
            )
    return markdown(["Task", "`fast`", "Largest standard error", "`paper`", "The prior"], rows)


def bandit_gaps() -> str:
    players, rows = ("gittins", "greedy", "thompson", "random"), []
    for member, record in records("all_tasks") + records("bandit_paper"):
        if member.experiment.task.startswith("bandit"):
            others = [_number(record["results"]["references"][p]["gap"]) for p in players]
            ours = _range(record) if len(scores(record)) > 1 else _mean_and_seeds(record)
            steps, error = f"{member.experiment.steps:,}", _number(scores(record, "_stderr").max())
            rows.append([_title(member), steps, ours, error, *others])
    header = ["Experiment", "Steps", "Network", "Largest standard error", *map(str.title, players)]
    return markdown(header, rows)


def explained_variance() -> str:
    paper_recipe, rows = _by_name("prediction_paper") | _by_name("bandit_paper"), []
    for record in _by_name("all_tasks").values():
        task = record["results"]["task"]
        pairs = [
            run and [run["results"][stage]["explained_variance"] for stage in STAGES]
            for run in (record, paper_recipe.get(f"{task}/paper"))
        ]
        shares = [*pairs, PAPER_EXPLAINED_VARIANCE[task]]
        rows.append(
            [f"`{task}`", *("{:.2f} → {:.2f}".format(*x) if x else _NOT_RUN for x in shares)]
        )
    return markdown(["Task", "`fast`", "`paper`", "Published"], rows)


def control_returns() -> str:
    found, recipes, rows = _by_name("control"), ("ais", "ais_tuned", "ppo"), []
    for task, published in PUBLISHED_RETURNS.items():
        ours = [_mean_and_seeds(found.get(f"{task}/{recipe}")) for recipe in recipes]
        rows.append([f"`{task}`", *ours, *(f"{x:,}" if x else "" for x in published)])
    header = ["Task", *(f"`{recipe}`" for recipe in recipes), "CleanRL", "Baselines", "Tianshou"]
    return markdown(header, rows)


def fast_control_returns() -> str:
    found, recipes, rows = _by_name("control_fast"), ("ais_fast", "ppo_fast"), []
    for task in (*PUBLISHED_RETURNS, "pendulum"):
        ours = [_mean_and_seeds(found.get(f"{task}/{recipe}")) for recipe in recipes]
        published = [value for value in PUBLISHED_RETURNS.get(task, ()) if value]
        rows.append([f"`{task}`", *ours, f"{max(published):,}" if published else ""])
    return markdown(["Task", *(f"`{recipe}`" for recipe in recipes), "Published PPO"], rows)


def _between(interval: tuple[float, float]) -> str:
    return " to ".join(map(_number, interval))


def ablations() -> str:
    """Student's interval for each mean, and Welch's for the lead of the whole agent."""
    stored = {member.folder: record for member, record in records("control_ablations")}
    whole, rows = {}, []
    for member in load_study("control_ablations").members:
        record, task = stored.get(member.folder), member.experiment.task
        interval = lead = ""
        if record is not None:
            values = scores(record)
            interval = _between(stats.ttest_1samp(values, 0).confidence_interval())
            if member.label == "ais_fast":
                whole[task] = values
            elif task in whole:
                test = stats.ttest_ind(whole[task], values, equal_var=False)
                difference = _number(whole[task].mean() - values.mean())
                lead = f"{difference} ({_between(test.confidence_interval())})"
        rows.append([f"`{task}`", f"`{member.label}`", _mean_and_seeds(record), interval, lead])
    header = ["Task", "Agent", "Mean (each seed)", "95% interval", "Lead of `ais_fast`"]
    return markdown(header, sorted(rows, key=lambda row: row[0]))


def side_by_side(study: str, tasks: Sequence[str]) -> str:
    found = _by_name(study)
    recipes = dict.fromkeys(member.label for member in load_study(study).members)
    rows = [
        [f"`{recipe}`", *(_mean_and_seeds(found.get(f"{task}/{recipe}")) for task in tasks)]
        for recipe in recipes
    ]
    return markdown(["Recipe", *(f"`{task}`" for task in tasks)], rows)


def _title(member: Member) -> str:
    name = member.experiment.name
    label = [] if name.endswith(f"/{member.label}") else [member.label]
    grid = [
        f"{path.rpartition('.')[2]} = {str(value).lower()}" for path, value in member.grid.items()
    ]
    return ", ".join([f"`{name}`", *label, *grid])


def every_run(*studies: str) -> str:
    rows = []
    for study in studies:
        stored = {member.folder: record for member, record in records(study)}
        for member in load_study(study).members:
            record, steps = stored.get(member.folder), f"{member.experiment.steps:,}"
            rows.append([_title(member), steps, _mean_and_seeds(record), _random_play(record)])
    return markdown(["Experiment", "Steps", "Mean (each seed)", "Random actions"], rows)


def _random_play(record: Record | None) -> str:
    results = record["results"] if record else {}
    found = results.get("references", {}).get("random")
    return _number(found[results["measure"]]) if found else ""
