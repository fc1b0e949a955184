import types

import pytest

from metaopt import UsageError, make_env
from metaopt.capabilities import Capabilities
from metaopt.envs.bandits import BanditTask
from metaopt.envs.priors import Beta

ARMS = (Beta(1, 1),) * 2


class Forwarding:
    def __init__(self, env):
        self.env = env

    def __getattr__(self, name):
        return getattr(self.env, name)


def test_a_plain_object_has_the_defaults_and_what_it_defines():
    found = Capabilities(types.SimpleNamespace(slow_reset=True, backend=object()))
    assert found.slow_reset
    assert not (found.on_host or found.hide_velocities or found.prevalidated)
    assert found.backend is found.arm_means is found.optimal is found.optimum_class is None


def test_a_shortcut_is_lost_with_the_step_that_it_stands_for():
    class Renamed(BanditTask):
        pass

    class Changed(BanditTask):
        def step(self, key, state, action):
            return super().step(key, state, 1 - action)

    assert Capabilities(Renamed(ARMS)).arm_means
    assert Capabilities(Changed(ARMS)).arm_means is None
    assert Capabilities(Forwarding(BanditTask(ARMS))).arm_means is None


def test_a_subclass_of_a_built_in_task_is_tried_out():
    class Broken(BanditTask):
        def reset(self, key):
            return super().reset(key)[1]

    assert Capabilities(BanditTask(ARMS)).prevalidated
    assert Capabilities(make_env("pendulum")).prevalidated
    with pytest.raises(UsageError, match=r"Broken\.reset must return \(state, TimeStep\)"):
        make_env(Broken(ARMS))
