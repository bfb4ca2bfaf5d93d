"""The working tree as a git repository and as a wheel. conftest.py gives these to all tests."""

import subprocess
import sys

import pytest
from harness import ROOT, need

PIP = f"{sys.executable} -m pip --disable-pip-version-check"


OFFLINE = "--quiet --no-index --no-build-isolation"


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    """The working tree as a git repository, with what is not yet committed."""
    need((ROOT / ".git").exists(), "this is no git clone")
    folder = tmp_path_factory.mktemp("repository")
    git = "git -c user.name=t -c user.email=t@example.com -c core.hooksPath=/dev/null"
    copy = f"git ls-files -zco --exclude-standard | tar -c --null --ignore-failed-read -T- | tar -xC {folder}"
    commit = f"cd {folder} && {git} init -q && {git} add . && {git} commit -qm all"
    subprocess.run(f"{copy} && {commit}", shell=True, cwd=ROOT, check=True)
    return folder


@pytest.fixture(scope="session")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run(f"{PIP} wheel {OFFLINE} --no-deps -w {folder} {repository}".split(), check=True)
    return next(folder.iterdir())
