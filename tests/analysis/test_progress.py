import logging
import types

from metaopt.analysis import progress


def test_only_a_long_silence_is_broken(monkeypatch, caplog):
    clock = types.SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(progress, "time", clock)
    with caplog.at_level(logging.INFO, "metaopt"):
        for seconds in progress.with_progress([1, 20, 1, 1], "Seeds", 4):
            clock.now += seconds
    assert caplog.messages == ["  Seeds: 2 of 4 done."]
