import random
import re

import numpy as np
import pytest

import metaopt
from metaopt import UsageError
from metaopt.envs.pomdp import cassandra

HEAD = """\
discount: 0.9
values: reward
states: dry damp wet
actions: wait water
observations: pale dark
"""
PLANT = (
    HEAD
    + """\
start: 0.5 0.5 0
T: wait
1 0 0
0.5 0.5 0
0 0.25 0.75
T: water : * : wet 1
O: *
0.9 0.1
0.5 0.5
0 1
R: water : * : * : * -1
R: * : * : damp : dark 4
"""
)
TRIVIAL = "T: * identity\nO: * uniform\nR: * : * : * : * 0\n"


def parse(text):
    return cassandra.parse(text.split("\n"))


def transitions(model):
    return model.transitions.matrix(model.states).toarray().reshape(model.states, model.actions, -1)


def test_a_file_gives_the_tables_worked_out_by_hand():
    model = parse(PLANT)
    np.testing.assert_array_equal(transitions(model)[1], [[0.5, 0.5, 0], [0, 0, 1]])
    np.testing.assert_array_equal(model.observations[1, 0], [0.9, 0.1])
    np.testing.assert_allclose(model.expected_rewards, [[0, -1], [1, -1], [0.5, -1]])
    np.testing.assert_array_equal(model.start, [0.5, 0.5, 0])
    assert model.discount == 0.9


def test_costs_are_negative_rewards():
    costs = parse(PLANT.replace("reward", "costs"))
    np.testing.assert_array_equal(costs.expected_rewards, -parse(PLANT).expected_rewards)


SAVED_AS = {
    "crlf": PLANT.replace("\n", "\r\n").encode(),
    "cr": PLANT.replace("\n", "\r").encode(),
    "bom": PLANT.encode("utf-8-sig"),
    "utf-16": PLANT.encode("utf-16"),
    "utf-16 big-endian": PLANT.encode("utf-16-be"),
    "plural": PLANT.replace("reward", "rewards").encode(),
    "colon before a number": re.sub(r" (-?\d)\n(?=O|R|$)", r" : \1\n", PLANT)
    .replace("0 : 1", "0 1")
    .encode(),
    "latin-1 comment": ("# Müller: T: x\n" + PLANT).encode("latin-1"),
    "comments everywhere": PLANT.replace("\n", "#: 1 \u2028 2 \f 3\n\n").encode(),
    "one line": PLANT.replace("\n", "\t").encode(),
    "a word a line": PLANT.replace(" ", "\n").encode(),
    "tight colons": re.sub(" ?: ", ":", PLANT).encode(),
    "no-break spaces": PLANT.replace(" ", "\xa0").encode(),
    "numbers": PLANT.replace("-1", "- 1.").replace("0.25", "2.5E-1").replace("0.1", "+.1").encode(),
    "capitals": PLANT.replace("discount", "Discount").replace("reward", "REWARD").encode(),
    "indices": PLANT.replace("T: water : * : wet", "T: 1 : * : 2").encode(),
    "keywords as names": PLANT.replace("water", "T").replace("wet", "start").encode(),
    "late start": (PLANT.replace("start: 0.5 0.5 0\n", "") + "start: dry damp").encode(),
    "no values": PLANT.replace("values: reward\n", "").encode(),
}


@pytest.mark.parametrize("content", SAVED_AS.values(), ids=SAVED_AS)
def test_files_as_people_save_them(content, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "plant.POMDP").write_bytes(content)
    assert metaopt.make_env("pomdp", path="~/plant.POMDP").model == parse(PLANT)


@pytest.mark.parametrize(
    ("statement", "weights"),
    [
        ("", [1, 1, 1]),
        ("start: uniform", [1, 1, 1]),
        ("start: 0.333 0.333 0.333", [1, 1, 1]),
        ("start: 0 1 0", [0, 1, 0]),
        ("start: 2", [0, 0, 1]),
        ("start: damp", [0, 1, 0]),
        ("start: dry wet", [1, 0, 1]),
        ("start include: 0 wet", [1, 0, 1]),
        ("start exclude : dry", [0, 1, 1]),
    ],
)
def test_every_form_of_start(statement, weights):
    model = parse(f"{statement}\n{HEAD}{TRIVIAL}T: water : wet reset")
    np.testing.assert_allclose(model.start, np.divide(weights, sum(weights)))
    np.testing.assert_allclose(transitions(model)[2, 1], model.start)


def random_statements(rng, sizes):
    """Statements of every form, and the dense tables that they write one after another."""
    states, actions, symbols = sizes
    shapes = dict(T=(actions, states, states), O=(actions, states, symbols))
    tables = {name: np.full(shape, 1 / shape[-1]) for name, shape in shapes.items()}
    tables["R"] = np.zeros((actions, states, states, symbols))
    lines = ["T: * uniform", "O: * : * uniform", "R: * : * : * : * 0"]

    def write(name, index, values):
        fields = " : ".join("*" if i == slice(None) else str(i) for i in index)
        lines.append(f"{name}: {fields} {' '.join(map(str, np.ravel(values)))}")
        tables[name][index] = values

    for name in rng.choice(list(tables), 12):
        shape = tables[name].shape
        fields = rng.integers(2 if name == "R" else 1, len(shape) + 1)
        index = tuple(rng.choice([slice(None), *range(size)]) for size in shape[:fields])
        if name == "R":
            write(name, index, rng.integers(-9, 9, shape[fields:]))
        elif fields == 3:
            write(name, (*index[:2], slice(None)), 0)
            write(name, (*index[:2], rng.integers(shape[-1])), 0.5)
            write(name, (*index[:2], slice(None)), 0)
            write(name, (*index[:2], rng.integers(shape[-1])), 1)
        elif fields == 1 and shape[1] == shape[2] and rng.random() < 0.5:
            lines.append(f"{name}: {'*' if index[0] == slice(None) else index[0]} identity")
            tables[name][index] = np.eye(states)
        else:
            uniform = np.full(shape[-1], 1 / shape[-1])
            write(name, index, rng.multinomial(4, uniform, shape[fields:-1]) / 4)
    return lines, tables


def test_random_files_equal_dense_tables_written_in_order():
    rng = np.random.default_rng(0)
    for _ in range(150):
        sizes = rng.integers(1, 5, 3)
        lines, tables = random_statements(rng, sizes)
        head = "discount: 0.5 states: {} actions: {} observations: {}".format(*sizes)
        model = cassandra.parse([head, *lines])
        np.testing.assert_allclose(transitions(model), tables["T"].swapaxes(0, 1))
        np.testing.assert_allclose(model.observations, tables["O"])
        expected = np.einsum("ast,ato,asto->sa", *tables.values())
        np.testing.assert_allclose(model.expected_rewards, expected, atol=1e-12)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0.9\n", "1.5\n", "line 1: `discount:` takes 0 to 1, but found 1.5"),
        ("0.9\n", "0,9\n", "line 1: `discount:` needs a number, but found '0,9'"),
        ("reward", "profit", "line 2: `values:` must be reward or cost"),
        ("dry damp wet", "dry damp dry", "line 3: 'dry' cannot name this state"),
        ("dry damp wet", "0", "line 3: There are 0 states"),
        ("dry damp wet", "2.5", "line 3: `states:` needs a count or names"),
        ("dry damp wet", "9999999999", "line 3: There are 9,999,999,999 states; the limits"),
        ("observations: pale dark\n", "", "line 6: `observations:` is missing"),
        ("start: 0.5 0.5 0", "start: 0.5 0.4 0", "line 6: `start:` sums to 0.9"),
        ("start: 0.5 0.5 0", "start: 0 1", "line 6: `start:` needs 3 numbers, but has 2"),
        ("start: 0.5 0.5 0", "start exclude: 0 1 2", "line 6: .* leaves no state"),
        ("start: 0.5 0.5 0", "actions: 2", "line 6: `actions` was already given on line 4"),
        ("1 0 0\n", "1 0\n", "line 7: `T: wait` needs 9 numbers, but has 8"),
        ("1 0 0\n", "nan 0 0\n", "line 8: `T: wait` needs a number, but found 'nan'"),
        ("0.25 0.75", "0.25 0.74", "line 10: The probabilities of `T: wait : wet` sum to 0.99"),
        ("0.25 0.75", "-0.25 1.25", "line 10: `T: wait` takes 0 to"),
        ("* : wet 1", "* : wett 1", "line 11: Unknown state 'wett'. Did you mean wet?"),
        ("* : wet 1", "* : 3 1", "line 11: There is no state 3: they are numbered 0 to 2"),
        ("* : wet 1", "dry : wet 1", "no probabilities given for `T: water : damp`"),
        ("O: *\n", "Z: *\n", "line 12: A colon follows 'Z'"),
        ("O: *\n", "O: * identity\nO: *\n", "line 12: `identity` needs as many observations"),
        ("water : * : * : * -1", "water -1", "line 16: `R: water` must have 2 to 4 fields"),
        ("dark 4", "dark 1e99", "line 17: .* but found 1e99"),
        (": dark 4", ":", "line 17: The file ends in the middle of"),
        ("dark 4", "dark 4\ndiscount: 0.5", "line 18: `discount:` must come before the tables"),
        ("discount", "A plant\ndiscount", "line 1: Found 'A' before any statement"),
        ("discount", "d\0i\0", "line 1: This is not text in UTF-8"),
        ("dry damp wet", "3 // three rooms here", "line 3: .* '//' looks like .* begins with #"),
        ("dry damp wet", "3 rooms", "line 3: .* 'rooms' looks like the start of a comment"),
        ("wait water", "wait water % or not", "line 4: .* '%' looks like the start of a comment"),
        ("dry damp wet", "3;", "line 3: `states:` needs a count or names"),
        (PLANT[PLANT.index("R:") :], "", "line 12: The file ends with no `R:` statement"),
    ],
)
def test_a_fault_is_refused_with_its_line(old, new, message):
    assert old in PLANT
    with pytest.raises(UsageError, match=message):
        parse(PLANT.replace(old, new, 1))


def test_a_model_past_the_limit_is_refused_before_the_rest_is_read():
    def lines(*first):
        yield from (*first, "O: * uniform", "R: ")
        raise AssertionError("read on")

    with pytest.raises(UsageError, match=r"line 2: The observations need .* the limit is"):
        cassandra.parse(lines("discount: 0.9 states: 50000", "actions: 100 observations: 100"))
    with pytest.raises(UsageError, match=r"line 2: The `T:` statements need .* the limit is"):
        cassandra.parse(
            lines("discount: 0.9 states: 50000 actions: 2 observations: 2", "T: * uniform")
        )


def test_a_large_sparse_model_loads():
    assert (
        parse(f"discount: 0.9 states: 20000 actions: 8 observations: 2 {TRIVIAL}").states == 20000
    )


def test_mangled_files_load_as_sound_models_or_are_refused_with_a_line():
    rng, loaded = random.Random(0), 0
    pieces = re.findall(r"\S+|\s+", PLANT)
    odd = [
        "*",
        ":",
        "-",
        "#",
        "\n",
        "",
        "uniform",
        "identity",
        "reset",
        "1e400",
        "٣",
        "²",
        "9" * 5000,
    ]
    for _ in range(2500):
        mangled = list(pieces)
        for _ in range(rng.randint(1, 3)):
            place = rng.randrange(len(mangled))
            mangled[place : place + rng.choice([0, 1, 1, 5])] = [rng.choice(pieces + odd * 4)]
        try:
            model = parse("".join(mangled))
        except UsageError as error:
            assert re.match(r"line \d+: ", str(error))
            continue
        loaded += 1
        for table in (transitions(model), model.observations, model.start):
            assert table.min() >= 0
            np.testing.assert_allclose(table.sum(-1), 1)
        assert np.isfinite(model.expected_rewards).all()
    assert loaded > 30
