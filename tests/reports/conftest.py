import html.parser
import json

import jax
import numpy as np
import pytest

from metaopt.analysis.state_maps import StateMap
from metaopt.config import catalogue
from metaopt.runs import folders, manifests, named_arrays
from metaopt.runs.file_discovery import find_dependencies
from metaopt.runs.run import Run
from metaopt.runs.snapshots import save


@pytest.fixture
def brief_maps(monkeypatch):
    monkeypatch.setattr(StateMap, "for_task", lambda env: StateMap(width=8, updates=20))


@pytest.fixture
def make_run(tmp_path):
    """A run folder with random parameters at `snapshots`, which spares the tests training."""

    def make(experiment, changes, *, folder="run", snapshots=(0, 100), nan=(), logged=()):
        config = catalogue.load_experiment(experiment, {"seed": 0} | changes)
        (tmp_path / folder).mkdir(parents=True)
        env = config.make_env()
        manifest, files = manifests.new(config, env), find_dependencies(config, env)
        manifest = folders.create(tmp_path / folder, manifest, config, 100, files)
        run = Run.known(tmp_path / folder, manifest, config)
        shapes = jax.eval_shape(lambda: run.learner.params(run.learner.init(jax.random.key(0))))
        rng, rows = np.random.default_rng(len(folder)), []
        for step in snapshots:
            lost = np.isin(run.seeds, nan) & (step > 0)

            def draw(shape, lost=lost):
                values = rng.normal(0, 0.3, (config.seeds, *shape.shape)).astype(shape.dtype)
                values[lost] = np.nan
                return values

            params = jax.tree.map(draw, shapes)
            if "normaliser" in params:
                params["normaliser"] = jax.tree.map(np.abs, params["normaliser"])
            save(run.path, step, named_arrays.to_named(params), lasting=True)
            for seed in run.seeds:
                values = {"nan": 1} if lost[seed] else {name: rng.random() for name in logged}
                rows.append({"seed": seed, "step": step, "update": step} | values)
        run.metrics_path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return run

    return make


class Parsed(html.parser.HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.text, self.tags, self.figures, self.addresses = "", set(), [], []
        self.feed((folder / "report.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.figures += [dict(attrs)["id"]] if tag == "figure" else []
        self.addresses += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data + " "


@pytest.fixture
def read_page():
    return Parsed
