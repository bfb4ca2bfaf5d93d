import os
import tempfile

import pytest
from cluster import Cluster, unavailable
from harness import ROOT, ClusterSite, Site, need
from hypothesis import HealthCheck, settings

from launch_safe.util import messages

# The machine may be busy, and a failure must come again on the next run.
settings.register_profile(
    "steady", deadline=None, derandomize=True, suppress_health_check=list(HealthCheck)
)
settings.load_profile("steady")


# A test with one of these markers runs only with the option of the same name.
OPTIONAL = {
    "matrix": "too slow for `make test`; `make matrix` runs it",
    "sites": "needs what slurm/install-sites installs; `make sites` runs it",
}


def pytest_addoption(parser):
    for name in OPTIONAL:
        parser.addoption(f"--{name}", action="store_true", help=f"also run the `{name}` tests")


def pytest_configure(config):
    for name, meaning in OPTIONAL.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for name in OPTIONAL:
        if not config.getoption(name):
            config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker(name)])
            items[:] = [item for item in items if not item.get_closest_marker(name)]
    for item in items:
        if {"cluster", "local"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)
        if "local" in item.fixturenames:  # These share this machine's ports, so they take turns.
            item.add_marker(pytest.mark.xdist_group("local"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """In CI a skip is a failure: it would hide that a whole kind of test has not run."""
    report = yield
    if report.skipped and os.environ.get("CI") and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"skipped in CI: {report.longrepr[2]}"
    return report


@pytest.fixture(autouse=True)
def nothing_said_yet():
    messages._said.clear()


@pytest.fixture(scope="session")
def cluster():
    need(not unavailable(), unavailable())
    made = Cluster(tempfile.mkdtemp(prefix="ls-", dir="/tmp"))
    made.up()
    yield made
    made.down()


@pytest.fixture
def site(cluster):
    """A fresh folder on the test cluster's shared disk, and a shell in it."""
    with ClusterSite(cluster) as made:
        yield made


@pytest.fixture
def local(tmp_path):
    """The same on this machine, with no scheduler."""
    with Site(tmp_path) as made:
        yield made


def _stack(version):
    """The `bin` folder of the environment that has this transformers."""
    folder = ROOT / f".venv-{version}" / "bin"
    need((folder / "launch-safe").exists(), f"the {version} stack is missing: run `make matrix`")
    return folder


@pytest.fixture
def any_stack(request):
    """Parametrize it indirectly, with a version. None is the current stack."""
    return request.param and _stack(request.param)


@pytest.fixture
def old_stack():
    return _stack("4.36")


@pytest.fixture
def stack_4_38():
    return _stack("4.38")


def pytest_terminal_summary(terminalreporter):
    reports = terminalreporter.stats.get("passed", [])
    cases = sum(
        value for report in reports for name, value in report.user_properties if name == "crashes"
    )
    if cases:
        terminalreporter.write_line(f"{cases} crashes were survived")
