import numpy as np
import pandas as pd
import pytest

from metaopt._utils.checks import UsageError
from metaopt.trials.reader import read_trials
from metaopt.trials.reader.remarks import Remarks
from metaopt.trials.reader.table import Layout

CLEAN = """subject,block,trial,choice,reward,rt
007,1,1,1,0.5,300
007,1,2,2,-1.25,310
007,2,1,2,3,320
007,2,2,2,2.5,330
NA,1,1,1,7,340
NA,1,2,1,8,350
"""
HEADER, *ROWS = CLEAN.splitlines(keepends=True)
BODY = "".join(ROWS)
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def read(tmp_path):
    def read(content, binary=False, priors="aa", **layout):
        if not isinstance(content, pd.DataFrame):
            path = tmp_path / "trials.csv"
            path.write_bytes(content.encode() if isinstance(content, str) else content)
            content = path
        layout = Layout(**layout)
        remarks = Remarks(layout.accept)
        trials = read_trials(content, layout, priors, binary, remarks)
        return trials, " ".join(remarks.reading.values()), " ".join(remarks.warnings)

    return read


FORMS = {
    "clean": CLEAN,
    "decimal commas": GERMAN,
    "quoted decimal commas": CLEAN.replace("0.5", '"0,5"')
    .replace("-1.25", '"-1,25"')
    .replace("2.5", '"2,5"'),
    "tabs in UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "spaces": CLEAN.replace(",", "  "),
    "Windows": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "title": "Choice and reward by subject, block and trial;;;;;\n;;;;;\n" + GERMAN,
    "title in words": "choice reward subject block trial forced\n\n" + CLEAN,
    "blank rows": HEADER + "\n,,,,,\n" + BODY + "  \n,,,,,\n",
    "padding": CLEAN.replace(",", " , ").replace("\n", ",\n"),
    "other names": "Participant ID,GAME,Trial No.,Action,Outcome (points),rt\n" + BODY,
    "joined files": HEADER + "".join(ROWS[:4]) + HEADER + "".join(ROWS[4:]),
    "a row of instructions": HEADER + "007,,,,,5000\n" + BODY,
    "comments and a total": "# pilot\n" + CLEAN + "# the end\nTotal,8,9,9,19.75,1950\n",
    "interleaved": HEADER + "".join(ROWS[i] for i in (1, 4, 2, 0, 5, 3)),
    "a long transcript": CLEAN.replace("310", "the game gave a reward for (that choice " * 3500),
    "a transcript of many lines": CLEAN.replace("310", '"You chose 2, and won\n\n""3"", so, on"'),
    "a quote within a cell": CLEAN.replace("310", '5" wide').replace("330", '7" wide'),
    "typographic minus": CLEAN.replace("-", "−"),
    "labels": CLEAN.replace(",2,-1", ",Right,-1")
    .replace(",2,3,", ",right,3,")
    .replace(",2,2.5", ",RIGHT,2.5")
    .replace(",1,0.5", ",left,0.5")
    .replace(",1,7", ",left,7")
    .replace(",1,8", ",left,8"),
}


@pytest.mark.parametrize("form", FORMS)
def test_files_as_people_save_them_read_alike(read, form):
    trials, _, warnings = read(FORMS[form])
    assert trials["subject"].tolist() == ["007"] * 4 + ["NA"] * 2
    assert trials["key"].tolist() == [0, 0, 1, 1, 2, 2]
    assert trials["arm"].tolist() == [0, 1, 1, 1, 0, 0]
    assert trials["reward"].tolist() == [0.5, -1.25, 3, 2.5, 7, 8]
    assert not warnings


@pytest.mark.parametrize(
    ("content", "layout", "message"),
    [
        ("", {}, "empty"),
        (HEADER, {}, "no trials below"),
        (CLEAN.replace("choice", "wahl"), {}, "--column=choice=NAME. The columns are 'subject'"),
        (CLEAN, dict(columns=dict(reward="gain")), "no column 'gain'"),
        (CLEAN, dict(columns=dict(rewards="rt")), "Did you mean reward"),
        (CLEAN.replace("reward,rt", "outcome,payoff"), {}, "could each be the reward"),
        (CLEAN.replace("rt", "reward"), {}, "share a name"),
        (CLEAN.replace("0.5", "0,5"), {}, "Row 2 has more cells"),
        (CLEAN.replace("2.5", "#DIV/0!"), {}, "row 5, the column 'reward' holds '#DIV/0!'"),
        (CLEAN.replace("2.5", "inf"), {}, "row 5.*finite"),
        (GERMAN.replace(";7;", ";1.200;"), {}, "row 6.*mixes commas and points"),
        ('choice,reward\n1,"1,200"\n2,900\n', {}, "decimals or thousands"),
        (CLEAN.replace("007,2,2", ",2,2"), {}, "row 5.*fill them down"),
        (CLEAN + "NA,1,,1,19.75,\n", {}, "row 8, the column 'trial' is empty"),
        (CLEAN + ROWS[0], {}, "Rows 2 and 8 are both trial 1 of episode '1' of subject '007'"),
        ("choice,reward\n1,1\n2,0\n0,0\n1,1\n2,1\n", {}, "row 4.*--set=arms=3.*--missed"),
        (CLEAN, dict(arms=["a", "b"]), "row 2.*The arms are 'a', 'b'"),
        (CLEAN, dict(binary=True), "two values"),
        (CLEAN, dict(forced=2), "nothing to score"),
        (CLEAN, dict(columns=dict(forced="rt")), "row 2.*on a forced trial"),
        (CLEAN.replace("NA", "Jürgen").encode("cp1252"), {}, "--encoding=cp1252"),
        (CLEAN.replace("300", '"300'), {}, "a quote in row 2 is never closed"),
        (CLEAN.replace("310", '"').replace("340", '"'), {}, "quote in row 3 joins 4 lines"),
        (CLEAN.replace("310", '"um').replace("320", '"so"'), {}, "quote in row 3 joins 2 lines"),
        ('choice,note,reward\n1,",1\n2,x,0\n1,",1\n', {}, "quote in row 2 joins 3 lines"),
        (CLEAN, dict(accept="all"), "Unknown value of accept"),
    ],
)
def test_a_fault_is_refused_with_its_cause(read, content, layout, message):
    with pytest.raises(UsageError, match=message):
        read(content, **layout)


def test_missed_trials_keep_their_turn_and_are_named(read):
    content = "trial,choice,reward\n1,1,1\n2,NA,0\n4,2,\n5,99,0\n6,2,0\n7,0,\n"
    trials, how, warnings = read(content, binary=True, missed=99)
    assert trials["arm"].tolist() == [0, -1, -1, 1, -1, 1, -1]
    np.testing.assert_array_equal(trials["reward"], [1, *[np.nan] * 4, 0, np.nan])
    assert "3 scored, 0 forced and 4 missed" in how
    assert "trial 2 of episode '1' of subject 'all' (row 3), trial 3" in warnings
    assert "1 trial with no reward: trial 4" in warnings


@pytest.mark.parametrize(
    ("games", "numbers", "steps"),
    [
        ("aabb", (0, 1, 0, 1), [0, 1, 0, 1]),
        ("aabb", (1, 2, 3, 4), [0, 1, 0, 1]),
        ("abab", (1, 2, 3, 4), [0, 1, 0, 1]),
        ("aabb", (1, 2, 3, 5), [0, 1, 0, 2]),
        ("aabb", (1, 2, 2, 3), [0, 1, 1, 2]),
        ("aabb", (10, 20, 10, 20), [0, 1, 0, 1]),
    ],
)
def test_trial_numbers_may_restart_or_run_on(read, games, numbers, steps):
    frame = pd.DataFrame(dict(game=list(games), trial=numbers, choice=1, reward=0.5))
    trials = read(frame)[0]
    assert trials.dropna(subset="row")["step"].tolist() == steps


def test_episodes_come_from_several_columns_or_from_restarts(read):
    frame = pd.DataFrame(dict(session=[1, 1, 2, 2], block=1, choice=[0, 1] * 2, reward=1.0))
    assert read(frame.set_index("session"))[0]["episode"].tolist() == ["1 / 1"] * 2 + ["2 / 1"] * 2
    assert read(frame, columns=dict(episode=None))[0]["step"].tolist() == [0, 1, 2, 3]
    trials, how, _ = read("t,choice,reward\n1,1,1\n2,2,1\n1,1,1\n2,2,1\n3,2,1\n")
    assert trials["step"].tolist() == [0, 1, 0, 1, 2]
    assert "no episode column" in how


@pytest.mark.parametrize(
    ("choices", "options", "arms", "said"),
    [
        ("0 1 1.0", {}, [0, 1, 1], "numbered from 0"),
        ("2 1 2", {}, [1, 0, 1], "numbered from 1"),
        ("1 -1 1", {}, [1, 0, 1], "'-1' is arm 0"),
        ("J F f", dict(arms=["j", "F"]), [0, 1, 1], "as given"),
        ("B A Z", dict(accept="own_labels"), [1, 0, 0], "labelled anew"),
    ],
)
def test_arms_are_numbered_or_labelled(read, choices, options, arms, said):
    frame = pd.DataFrame(dict(game=[1, 1, 2], choice=choices.split(), reward=0.5))
    trials, how, warnings = read(frame, **options)
    assert trials["arm"].tolist() == arms
    assert said in how + warnings


@pytest.mark.parametrize("rewards", [(1, -1), (1, 0), (10, 0), (True, False), ("Win", "loss")])
def test_two_rewards_are_a_win_and_a_loss(read, rewards):
    trials, how, _ = read(pd.DataFrame(dict(choice=[1, 2], reward=rewards)), binary=True)
    assert trials["reward"].tolist() == [1, 0]
    assert "is a win" in how


def test_forced_trials_are_marked_or_suspected(read):
    frame = pd.DataFrame(dict(kind=["forced", "free", "free"], choice=[1, 2, 1], reward=0.5))
    with pytest.raises(UsageError, match="--column=forced=kind"):
        read(frame)
    for layout in dict(columns=dict(forced="kind")), dict(forced=1):
        assert read(frame, **layout)[0]["status"].tolist() == ["forced", "scored", "scored"]


@pytest.mark.parametrize("name", ["Sum", "Total", "mean", "#1"])
@pytest.mark.parametrize("numbered", [False, True])
def test_a_subject_may_be_named_like_a_total_or_a_comment(read, name, numbered):
    frame = pd.DataFrame(
        dict(subject=["ann", name] * 3, choice=[1, 2, 2, None, 1, 1], reward=[1, 0, 1, None, 0, 1])
    )
    frame = frame.assign(trial=[1, 1, 2, 2, 3, 3]) if numbered else frame
    trials = read(frame.to_csv(index=False))[0]
    assert trials["subject"].tolist() == ["ann"] * 3 + [name] * 3


def test_a_total_is_left_out_by_its_row(read):
    for total in "Total,,1", "Sum,3,1":
        trials, how, _ = read(f"subject,choice,reward\nann,1,1\nann,2,0\n{total}\n")
        assert len(trials) == 2 and "row 4" in how


def test_with_only_two_columns_an_empty_row_is_a_missed_trial(read):
    frame = pd.DataFrame(dict(choice=[1, None, 2], reward=[1, None, 0]))
    for content in frame, frame.to_csv(index=False), frame.to_csv(index=False, sep="\t"):
        assert read(content)[0]["status"].tolist() == ["scored", "missed", "scored"]


def test_labels_in_fixed_sets_are_each_episodes_own(read):
    frame = pd.DataFrame(dict(game=[1, 1, 2, 2, 3], choice=list("BAYZZ"), reward=0.5))
    assert read(frame)[0]["arm"].tolist() == [1, 0, 0, 1, 0]


def rows(text):
    return text.replace(" ", "\n") + "\n"


FORCED_ARMS = "choice,reward,forced 0,1,0 1,0,1 1,1,"
BLANK_LOSSES = "choice,reward 1,1 2, 2,1"
BINARY = dict(binary=True)


@pytest.mark.parametrize(
    ("text", "task", "option", "answer", "column", "expected"),
    [
        (
            "choice,reward safe,0 risky,1",
            dict(priors="ab"),
            "arms",
            ["safe", "risky"],
            "arm",
            [0, 1],
        ),
        ("choice,reward 1,0 1,1", dict(priors="ab"), "arms", [0, 1], "arm", [1, 1]),
        (BLANK_LOSSES, BINARY, "empty_reward", 0, "reward", [1, 0, 1]),
        (BLANK_LOSSES, BINARY, "accept", "unseen_rewards", "reward", [1, np.nan, 1]),
        ("choice,reward 1,3 2, 2,7", {}, "empty_reward", 0, "reward", [3, 0, 7]),
        (
            "id,choice,reward a,1,1 a,2,0 b,1, b,1, b,2, b,1,1",
            *(BINARY, "empty_reward", 0, "reward", [1, 0, 0, 0, 0, 1]),
        ),
        ("choice,reward 1,1 9, 1,0", BINARY, "missed", 9, "arm", [0, -1, 0]),
        ("choice,reward 1,1 2,2", BINARY, "win", 1, "reward", [1, 0]),
        ("choice;reward 1;1.200 2;900", {}, "decimal", ",", "reward", [1200, 900]),
        ("choice;reward 1;1.200 2;900", {}, "decimal", ".", "reward", [1.2, 900]),
        ('choice,reward 1,"1,200.5" 2,9', {}, "decimal", ".", "reward", [1200.5, 9]),
        (FORCED_ARMS, {}, "column", dict(forced_arm="forced"), "status", "forced forced scored"),
        (FORCED_ARMS, {}, "accept", "empty_is_free", "status", "scored forced scored"),
        (
            "choice,reward,free 1,1,0 2,0,1",
            {},
            "column",
            dict(free="free"),
            "status",
            "forced scored",
        ),
        (
            "choice,reward,free 1,1,0 2,0,1",
            {},
            "column",
            dict(forced=None),
            "status",
            "scored scored",
        ),
        ("game,choice,reward 1,1,1 1,2,0 2,1,1 2,0,0", {}, "missed", 0, "arm", [0, 1, 0, -1]),
        ("id,t,choice,reward Al,1,1,1 Al,2,2,0 al,3,1,1", {}, "accept", "names", "step", [0, 1, 0]),
        ("id,choice,reward al,1,1 NA,2,0 al,1,1", {}, "accept", "names", "step", [0, 1, 0]),
        ("id,choice,reward al,0,1 al,1,0 Sum,1,1", {}, "accept", "names", "step", [0, 1, 0]),
        ("trial,choice,reward 1,1,1 5,2,0 20,1,1", {}, "accept", "skips", "step", [0, 1, 2]),
        ("id,choice,reward 1,1,1 2,2,0", {}, "column", dict(subject=None), "step", [0, 1]),
        ("choice,reward 1,1 2,0 ,", {}, "accept", "padding", "step", [0, 1]),
    ],
)
def test_a_guess_is_refused_with_the_option_that_settles_it(
    read, text, task, option, answer, column, expected
):
    with pytest.raises(UsageError, match=f"--{option}"):
        read(rows(text), **task)
    trials = read(rows(text), **task, **{"columns" if option == "column" else option: answer})[0]
    expected = expected.split() if isinstance(expected, str) else expected
    np.testing.assert_array_equal(trials[column].tolist(), expected)
