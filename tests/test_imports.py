"""import-linter holds the layers. This holds what is within them."""

import graphlib

import pytest


def test_no_modules_import_each_other_in_a_cycle():
    graph = pytest.importorskip("grimp").build_graph("metaopt", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports) > 100
