import pytest
from hypothesis import settings

from support import User

pytest_plugins = ["cluster"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def user(tmp_path):
    """A user of the fork backend."""
    user = User(tmp_path)
    yield user
    user.clean_up()


def pytest_generate_tests(metafunc):
    """Dask takes a second to start, so it joins only for the backends' contract."""
    if "anywhere" in metafunc.fixturenames:
        is_contract = metafunc.definition.path.parent.name == "engine"
        metafunc.parametrize("anywhere", ["fork", "slurm", *["dask"] * is_contract], indirect=True)


@pytest.fixture
def anywhere(request, user):
    """A user of each backend in turn."""
    user.options = ["--backend", request.param]
    if request.param == "slurm":
        user.env.update(request.getfixturevalue("slurm").env)
    return user
