"""The file format, for both the MDP and its abstraction."""

import dataclasses
import json
import re

import numpy as np
import pytest

from metaopt._utils.checks import UsageError
from metaopt.bounds import certify, load_problem
from metaopt.envs import rules, tables

ROWS = [[[1, 0, 0], [0, 0.5, 0.5]], [[0, 1, 0], [0, 0, 1]], [[0.25, 0.75, 0], [0, 0, 1]]]
PLAIN = {"transitions": ROWS, "rewards": [[0, 1], [2, 3], [4, 5]], "discount": 0.9}
FULL = PLAIN | {
    "version": 1,
    "name": "Ünïcode",
    "start": [1, 0, 0],
    "first_memory": [0, 0, 1],
    "update": [[[0, 1], [0, 0], [1, 1]], [[0, 0], [1, 0], [1, 1]]],
    "approximate_rewards": [[1, 2], [3, 4]],
    "approximate_transitions": ROWS[:2],
    "state_metric": [[0, 1, 2], [1, 0, 1], [2, 1, 0]],
    "memory_metric": [[0, 3], [3, 0]],
    "kernel": [[2, 1, 0], [1, 2, 1], [0, 1, 2]],
}


@pytest.fixture
def load(tmp_path):
    def load(content, name="mdp.json"):
        content = json.dumps(content).encode() if isinstance(content, dict) else content
        (tmp_path / name).write_bytes(content)
        return load_problem(tmp_path / name)

    return load


def assert_full(problem):
    mdp, abstraction, model = problem
    found = vars(mdp) | vars(abstraction) | {f"approximate_{k}": v for k, v in vars(model).items()}
    for key in FULL.keys() - {"version", "name"}:
        np.testing.assert_allclose(found[key], FULL[key], rtol=1e-6, err_msg=key)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_json_as_people_save_it(load, encoding, newline):
    text = json.dumps(FULL, indent=1, ensure_ascii=False).replace("\n", newline)
    assert_full(load(text.encode(encoding)))


def test_floats_for_integers(load):
    assert_full(load(json.loads(json.dumps(FULL), parse_int=float)))
    assert load(PLAIN | {"features": [0.0, 1.0, 1.0], "window": 2.0}).abstraction.memories == 4


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz(tmp_path, save):
    save(tmp_path / "mdp.npz", **FULL | {"transitions": np.float32(ROWS), "discount": [0.9]})
    assert_full(load_problem(tmp_path / "mdp.npz"))


def test_defaults_are_the_identity_and_a_fit(load):
    np.testing.assert_array_equal(load(PLAIN).approximator.transitions, ROWS)
    model = load(PLAIN | {"features": [0, 0, 0], "rewards": [0, 1, 8], "start": None}).approximator
    np.testing.assert_array_equal(model.rewards, [[4, 4]])
    np.testing.assert_allclose(model.transitions[0], np.mean(ROWS, axis=0))


def test_rounded_rows_are_scaled_to_sum_to_1(load):
    assert load(PLAIN | {"start": [0.333333] * 3}).mdp.start == pytest.approx([1 / 3] * 3, 1e-14)


def with_row(row):
    return {"transitions": [*ROWS[:2], [ROWS[2][0], row]]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (with_row([0.5, 0.4, 0]), "transitions[2][1] sums to 0.9;"),
        (with_row([1.5, -0.5, 0]), "transitions[2][1][1] is -0.5; a probability"),
        (with_row([0, 1, np.nan]), "transitions[2][1][2] is nan"),
        (with_row([0, 1, None]), "transitions[2][1][2] is null"),
        (with_row([0, "1", 0]), "transitions[2][1][1] is '1'"),
        (with_row([0, 1]), "transitions[2][1] has length 2, but transitions[0][0] has length 3"),
        (with_row(1), "transitions[2][1] is a number"),
        ({"transitions": np.swapaxes(ROWS, 0, 1).tolist()}, "[states, actions, states], got [2, 3"),
        ({"transitions": []}, "transitions must have the shape"),
        ({"rewards": [[0, 1]]}, "rewards must have the shape [3 states, 2 actions], got [1, 2]"),
        ({"rewards": [0, np.inf, 1]}, "rewards[1] is inf"),
        ({"rewards": [0, 1e300, 1]}, "rewards[1] is 1e+300"),
        ({"rewards": None}, "'rewards' is missing"),
        *(({"discount": value}, "discount must be") for value in (0, 1, -0.5, np.nan, "0.9", True)),
        ({"start": [1, 1, 1]}, "start sums to 3"),
        ({"state_metric": [[0, 1, 3], [1, 0, 1], [3, 1, 0]]}, "state_metric[0][2] is 3; a way"),
        (
            {"state_metric": [[0, 1, 1], [2, 0, 1], [1, 1, 0]]},
            "[0][1] is 1; the matrix must be sym",
        ),
        ({"state_metric": np.ones((3, 3)).tolist()}, "state_metric[0][0] is 1"),
        ({"memory_metric": np.zeros((3, 3)).tolist()}, "memory_metric[0][1] is 0"),
        ({"kernel": (1 - np.eye(3)).tolist()}, "kernel must be positive semi-definite"),
        ({"features": [0, 0.5, 1]}, "features[1] is 0.5"),
        ({"features": [0, 1, 1], "window": 40}, "memories; the limit is 1,000"),
        ({"window": 0}, "window must be"),
        ({"first_memory": [0, 0, 0]}, "go together"),
        (FULL | {"features": [0, 0, 1]}, "not both"),
        (
            FULL | {"first_memory": [0, 2, 1]},
            "first_memory[1] is 2; it must be a whole number from",
        ),
        (FULL | {"update": [[[0, 1]] * 3]}, "update[0][0][1] is 1"),
        (FULL | {"approximate_transitions": ROWS}, "approximate_transitions must have the shape"),
        ({"feature": [0, 0, 1]}, "Did you mean features"),
        ({"version": 2}, "version is 2"),
    ],
)
def test_a_fault_is_refused_with_its_place(load, change, message):
    with pytest.raises(UsageError, match=rf"mdp\.json: .*{re.escape(message)}"):
        load(PLAIN | change)


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (b'{"discount": 0.9,\n "rewards": [1 2]}', "a.json", "line 2, column 16"),
        (b"", "a.json", "line 1"),
        (b"[1]", "a.json", "one JSON object"),
        (b'{"discount": 0.9, "discount": 0.8}', "a.json", "appears twice"),
        (b"\x80\x04\x95 a pickle", "a.pkl", "neither NPZ nor JSON"),
        (b"PK\x03\x04 cut short", "a.npz", "not a sound NPZ"),
    ],
)
def test_unreadable_files(load, content, name, message):
    with pytest.raises(UsageError, match=message):
        load(content, name)


def test_no_pickle_is_loaded(tmp_path):
    class Marker:
        def __reduce__(self):
            return (tmp_path / "loaded").touch, ()

    np.savez(tmp_path / "mdp.npz", **PLAIN | {"rewards": np.array([Marker()])})
    with pytest.raises(UsageError, match="rewards is not a plain array"):
        load_problem(tmp_path / "mdp.npz")
    assert not (tmp_path / "loaded").exists()


def test_size_is_checked_before_parsing_or_unpacking(tmp_path, load, monkeypatch):
    monkeypatch.setattr(tables, "MAX_BYTES", 2**20)
    with pytest.raises(UsageError, match="2 MiB; the limit is 1 MiB"):
        load(b"x" * 2**21)
    np.savez_compressed(tmp_path / "mdp.npz", transitions=np.zeros(2**19))
    with pytest.raises(UsageError, match="4 MiB; the limit is 1 MiB"):
        load_problem(tmp_path / "mdp.npz")


def test_pymdptoolboxs_order_is_named_where_it_may_be_meant(load):
    swapped = PLAIN | {"transitions": np.swapaxes(ROWS, 0, 1).tolist()}
    with pytest.raises(UsageError, match="pymdptoolbox"):
        load(swapped)
    assert load(swapped | {"axes": "ASS"}).mdp == load(PLAIN).mdp
    square = {"transitions": [[[1, 0], [0, 1]]] * 2, "rewards": [0, 1], "discount": 0.5}
    with pytest.raises(UsageError, match=r"as many actions as states.*Set `axes`"):
        load(square)
    by_state, by_action = (load(square | {"axes": axes}).mdp for axes in ("SAS", "ASS"))
    assert (*by_state.optimal_values, *by_action.optimal_values) == pytest.approx((1, 2, 0, 2))
    assert dataclasses.replace(by_action, discount=0.9).optimal_values == pytest.approx([0, 10])
    with rules.of_format(2):
        assert load(square).mdp == by_state


def test_a_forbidden_state_does_not_hide_the_true_gap(load):
    # A corridor whose last cell pays 1. The model thinks that waiting at the start pays more.
    onward = np.eye(6)[[1, 2, 3, 4, 4, 5]]
    problem = load(
        {
            "transitions": np.stack([np.eye(6), onward], axis=1).tolist(),
            "rewards": [0, 0, 0, 0, 1, -1e16],
            "discount": 0.9,
            "start": [1, 0, 0, 0, 0, 0],
            "approximate_rewards": [[0.01, 0]] * 2 + [[0, 0]] * 3 + [[-1e16, -1e16]],
        }
    )
    np.testing.assert_allclose(problem.mdp.optimal_values[:5], 10 * 0.9 ** np.arange(4, -1, -1))
    assert certify(*problem).true_gap == pytest.approx(9)
