import json

import pytest

from metaopt._utils.checks import UsageError
from metaopt.cli.main import execute


def index(*flags):
    return json.loads(execute("gittins", [*flags, "--json"]))["index"]


def test_one_index_and_a_table():
    # From calibration by bisection, and from backward induction, in float64.
    assert index("--state=1,5", "--discount=0.95") == pytest.approx(0.287695, abs=1e-5)
    assert index("--family=gaussian", "--state=2") == pytest.approx(0.63428, abs=1e-5)
    expected = [[0.761434, 0.560111], [0.838141, 0.681037]]
    assert index("--size=2") == [pytest.approx(row, abs=1e-5) for row in expected]
    printed = execute("gittins", ["--family=gaussian", "--size=2"])
    assert printed.splitlines()[-1].split() == ["2", "0.63428"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--state=1"], "ALPHA,BETA"),
        (["--state=1,-2"], "beta must be a positive"),
        (["--family=gaussian", "--state=0"], "n must be a positive"),
        (["--family=gausian"], "Did you mean gaussian"),
        (["--discount=1"], "discount"),
        (["--size=100000"], "limit"),
        (["--size=3", "--state=1,1"], "not both"),
    ],
)
def test_mistakes_are_named(flags, message):
    with pytest.raises(UsageError, match=message):
        index(*flags)
