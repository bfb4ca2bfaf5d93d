import os
import re
import tempfile
from pathlib import Path

import pytest
from cluster import Cluster, unavailable
from harness import SHARED_JOBS, ClusterSite, Site, need, stack, until
from hypothesis import HealthCheck, settings
from packaging_fixtures import repository, wheel  # noqa: F401
from stray_clients import send_strays  # noqa: F401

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
    "front_ends": "needs axolotl's and LLaMA-Factory's environments; `make front-ends` runs it",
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
        if {"cluster", "local_ports"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)
        if group := _group(item):
            item.add_marker(pytest.mark.xdist_group(group))


def _group(item):
    """The name of the tests that must run on the same worker as this one, if any must."""
    if "local_ports" in item.fixturenames:
        return "local"
    for name in item.fixturenames:
        if (item.module.__name__, name) in SHARED_JOBS:
            number = item.callspec.indices.get(name, "") if hasattr(item, "callspec") else ""
            return f"{item.path.stem}.{name}{number}"
    return None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """In CI a skip is a failure: it would hide that a whole kind of test has not run."""
    report = yield
    if report.skipped and os.environ.get("CI") and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"skipped in CI: {report.longrepr[2]}"
    return report


@pytest.fixture(autouse=True)
def no_message_printed_yet():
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


@pytest.fixture(scope="session")
def local_ports():
    """Marks the tests that use this machine's ports, such as 29500. They take turns."""


@pytest.fixture
def local(tmp_path, local_ports):
    """The same on this machine, with no scheduler."""
    with Site(tmp_path) as made:
        yield made


@pytest.fixture
def memory_cgroup():
    """The folder of a new, empty cgroup below our own."""
    own = re.search(r"(?m):memory:(.*)$", Path("/proc/self/cgroup").read_text())
    need(own and os.geteuid() == 0, "this test needs root and cgroup v1's memory controller")
    group = Path(f"/sys/fs/cgroup/memory{own[1]}", f"launch-safe-{os.getpid()}")
    group.mkdir()
    yield group
    until(lambda: not (group / "tasks").read_text())
    group.rmdir()


@pytest.fixture
def any_stack(request):
    """Parametrize it indirectly, with a version. None is the current stack."""
    return request.param and stack(request.param)


@pytest.fixture
def old_stack():
    return stack("4.36")


@pytest.fixture
def stack_4_38():
    return stack("4.38")


def pytest_terminal_summary(terminalreporter):
    reports = terminalreporter.stats.get("passed", [])
    cases = sum(
        value for report in reports for name, value in report.user_properties if name == "crashes"
    )
    if cases:
        terminalreporter.write_line(f"{cases} crashes were survived")
