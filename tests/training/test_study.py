import pytest

from metaopt import UsageError
from metaopt.config import catalogue
from metaopt.training.study import load_study, read_study
from metaopt.training.study_workers import run_study

RUNS = '[[runs]]\nexperiments = ["bernoulli_uniform/fast"]\n'
# For the studies of release 0.1.0: the number of runs, and of seeds in all.
PINNED = {
    "ais_tuning": (15, 44),
    "all_tasks": (14, 116),
    "bandit_paper": (3, 3),
    "baseline_checks": (5, 18),
    "control": (18, 54),
    "control_checks": (5, 10),
    "control_full": (66, 3300),
    "control_mjx": (2, 2),
    "control_variants": (16, 32),
    "control_world_models": (4, 6),
    "memories": (6, 24),
    "prediction_paper": (10, 100),
    "width_sweep": (17, 51),
    "window_sweep": (18, 54),
}


def study_from(tmp_path, text, changes=None):
    (tmp_path / "mine.toml").write_text(text)
    return load_study(tmp_path / "mine.toml", changes)


@pytest.mark.parametrize("name", sorted({*PINNED, *catalogue.study_names()}))
def test_pinned_studies_resolve(name):
    study = load_study(name)
    if name in PINNED:
        assert (len(study.members), sum(m.experiment.seeds for m in study.members)) == PINNED[name]
        assert study.header.accelerator == (name in ("control_full", "control_mjx"))


def test_grids_multiply_and_files_are_found_beside_the_study(tmp_path):
    (tmp_path / "own.toml").write_text('base = "gaussian_precise/fast"\nseeds = 3')
    grid = 'grid.network = { width = [2, 4], memory = ["gru", "ssm"] }\nset.steps = 1e4\n'
    members = study_from(tmp_path, f'{RUNS}{grid}[[runs]]\nexperiments = ["own.toml"]').members
    networks = [(m.experiment.network.width, m.experiment.network.memory) for m in members]
    assert networks == [(2, "gru"), (2, "ssm"), (4, "gru"), (4, "ssm"), (32, "lstm")]
    assert members[0].folder == "runs/bernoulli_uniform-fast-network.width=2-network.memory=gru"
    assert members[0].experiment.steps == 10_000
    assert (members[-1].label, members[-1].experiment.seeds) == ("own", 3)


def test_changes_reach_every_run_or_narrow_a_grid():
    members = load_study("window_sweep", {"seeds": 1, "network.window": (1, 3)}).members
    assert {member.experiment.seeds for member in members} == {1}
    assert [m.experiment.network.window for m in members] == [1, 3] * 3 + [None] * 3


def test_a_label_cannot_leave_the_folder(tmp_path):
    (member,) = study_from(tmp_path, RUNS + 'label = "../../x"').members
    assert (tmp_path / member.folder).resolve().parent == tmp_path.resolve() / "runs"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", r"no \[\[runs\]\]"),
        ("format = 2\n" + RUNS, "Upgrade"),
        ('titel = "x"\n' + RUNS, "Did you mean title"),
        (RUNS + "seed = 3", "Did you mean runs.seeds"),
        (RUNS + RUNS, "share the folder"),
        (RUNS + "grid.network.width = 4", "must be a list"),
        (RUNS + "set = 4", "must be a table"),
        (RUNS + "set.network.widht = 4", "In bernoulli_uniform/fast: .*network.width"),
        (RUNS + f"grid.seed = {list(range(101))}\ngrid.steps = {list(range(100))}", "limit"),
        ('[[runs]]\ntasks = ["hopper"]', "both `tasks` and `recipes`"),
        ('[[runs]]\nexperiments = "hopper/ais"', "list of names"),
    ],
    ids=lambda value: value[-20:],
)
def test_mistakes_in_a_file_are_named(tmp_path, text, cause):
    with pytest.raises(UsageError, match=cause):
        study_from(tmp_path, text)


def test_nothing_starts_until_every_run_can(tmp_path):
    study = study_from(tmp_path, RUNS + "grid.env.horizon = [5, -1]")
    with pytest.raises(UsageError, match="horizon must be"):
        run_study(study, tmp_path / "study")
    assert not (tmp_path / "study").exists()


def test_other_folders_and_names_are_refused(tmp_path):
    with pytest.raises(UsageError, match="not empty"):
        run_study(study_from(tmp_path, RUNS), tmp_path)
    with pytest.raises(UsageError, match="Did you mean width_sweep"):
        load_study("width_sweeps")
    (tmp_path / "study.json").write_text('{"format": 1}')
    with pytest.raises(UsageError, match="damaged"):
        read_study(tmp_path)


def test_a_grid_of_words_is_replaced_without_inner_quotes():
    members = load_study("memories", {"network.memory": "gru,mamba"}).members
    assert [member.experiment.network.memory for member in members] == ["gru", "mamba"]


def test_a_file_that_replaces_a_grids_values_is_found_from_the_working_directory(project):
    (project / "cell.py").write_text("from flax.linen import MGUCell\n")
    (member,) = load_study("memories", {"network.memory": "cell.py:MGUCell"}).members
    assert member.experiment.network.memory == f"{project.resolve()}/cell.py:MGUCell"
