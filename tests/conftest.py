import os
import sys
import tempfile
from pathlib import Path

import pytest
from cluster import Cluster, unavailable
from harness import ClusterSite, Site, need


def pytest_collection_modifyitems(items):
    for item in items:
        if {"cluster", "local"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """In CI a skip is a failure: it would hide that a whole kind of test has not run."""
    report = yield
    if report.skipped and os.environ.get("CI") and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"skipped in CI: {report.longrepr[2]}"
    return report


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


@pytest.fixture(scope="session")
def old_stack():
    """The `bin` folder of an environment with transformers 4.36.2 and accelerate 0.25.0."""
    folder = Path(sys.prefix).with_name(".venv-old") / "bin"
    need((folder / "launch-safe").exists(), "the 4.36.2 stack is missing: run `make test`")
    return folder
