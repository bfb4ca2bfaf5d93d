"""The job finds its own address, interface and port."""

from launch_safe.util import network


def test_an_interface_in_nccls_own_files_is_kept(tmp_path, monkeypatch):
    both = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".nccl.conf").write_text("#NCCL_SOCKET_IFNAME=ib1\n")
    assert network.pin(both, network.LOOPBACK) == dict(zip(both, ("lo", "=lo")))
    (tmp_path / ".nccl.conf").write_text("NCCL_DEBUG=INFO\nNCCL_SOCKET_IFNAME=ib1\n")
    assert network.pin(both, network.LOOPBACK) == {"GLOO_SOCKET_IFNAME": "lo"}
    monkeypatch.setenv("NCCL_CONF_FILE", str(tmp_path / "absent"))
    assert "NCCL_SOCKET_IFNAME" in network.pin(both, network.LOOPBACK)
