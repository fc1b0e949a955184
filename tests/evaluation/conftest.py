from tests.reports.conftest import brief_maps, make_run  # noqa: F401
