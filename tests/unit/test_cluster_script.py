"""The test cluster itself."""

import pytest
from cluster import Cluster, ClusterError


def test_down_leaves_other_folders_alone(tmp_path):
    (tmp_path / "data").touch()
    with pytest.raises(ClusterError, match="not a cluster's folder"):
        Cluster(tmp_path).down()
    assert (tmp_path / "data").exists()
