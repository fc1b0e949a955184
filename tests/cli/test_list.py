import json
import re

from metaopt.cli.main import execute
from metaopt.envs.tasks import FAMILIES


def test_each_family_shows_its_experiments_and_where_to_start():
    data, shown, starts = json.loads(execute("list", ["--json"])), set(), {}
    for block in re.sub(r"\n {3,}", " ", execute("list", [])).split("\n\n"):
        family, *rows = block.splitlines()
        rows = [row.split() for row in rows if "(start)" in row and row.startswith(" ")]
        assert family not in FAMILIES or {row[0] for row in rows} <= FAMILIES[family].keys()
        for task, first, mark, *others in rows:
            assert mark == "(start)"
            starts[task] = first
            shown |= {f"{task}/{recipe}" for recipe in (first, *others)}
    assert shown == set(data["experiments"])
    assert [starts[task] for task in ("tiger", "hopper", "toy")] == ["fast", "ppo_fast", "ais"]
