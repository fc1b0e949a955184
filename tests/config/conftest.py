import pytest


@pytest.fixture(scope="session")
def env_of():
    """An experiment's task, which is built only once."""
    built = {}

    def env_of(config):
        if (task := (config.task, str(config.env))) not in built:
            built[task] = config.make_env()
        return built[task]

    return env_of
