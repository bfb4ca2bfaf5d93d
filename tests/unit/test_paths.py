import os

import pytest

from launch_safe.util.paths import absolute


@pytest.mark.parametrize("given", ["link/../out", "link/../../far/./out/", "link/../deep/../out"])
def test_a_parent_after_a_link_is_the_one_that_the_kernel_opens(tmp_path, monkeypatch, given):
    (tmp_path / "far/deep").mkdir(parents=True)
    (tmp_path / "far/out").mkdir()
    (tmp_path / "link").symlink_to("far/deep")
    monkeypatch.chdir(tmp_path)
    assert os.path.samefile(absolute(given), given)
    assert ".." not in absolute(given)


def test_other_links_stay(tmp_path):
    (tmp_path / "scratch").symlink_to("/tmp")
    assert absolute(tmp_path / "scratch/out") == f"{tmp_path}/scratch/out"
