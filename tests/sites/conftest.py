import pytest
from sandbox import Guest


@pytest.fixture(scope="session")
def guest(tmp_path_factory):
    made = Guest(tmp_path_factory.mktemp("guest"))
    yield made
    made.close()
