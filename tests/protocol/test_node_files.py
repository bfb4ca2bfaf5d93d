"""Files that other nodes cannot see, or that only their own node can use. With light ranks."""

import socket
from pathlib import Path

import light
import pytest
from light import PER_NODE, LightJob, own_files

from launch_safe.distributed.store import Store
from launch_safe.protocol.codec import Key
from launch_safe.util import fs

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")]


def test_a_save_needs_no_empty_folder_to_show_on_other_nodes(tmp_path, monkeypatch):
    """Mountpoint for S3 keeps a new folder to its own node until a file is in it."""

    def hidden(path):
        return "view1" in path.parts and path.name == "checkpoint-1" and path not in made

    def mkdir(path, *args, real=Path.mkdir, **kwargs):
        made.add(path)
        real(path, *args, **kwargs)

    def is_dir(path, real=Path.is_dir):
        return real(path) and not (hidden(path) and "staging" in path.parent.name)

    made, views = set(), [tmp_path / "view0", tmp_path / "view1"]
    (tmp_path / "disk").mkdir()
    for view in views:
        view.symlink_to("disk")
    monkeypatch.setattr(Path, "mkdir", mkdir)
    monkeypatch.setattr(Path, "is_dir", is_dir)
    monkeypatch.setattr(fs, "LONGEST_LAG", 5)
    assert not any(LightJob(views, (0, 0), tmp_path / "log", steps=(1,)).run())
    assert (tmp_path / "disk/checkpoint-1/rng_state_3.pth").exists()


@pytest.mark.parametrize("by_local_rank", [False, True])
def test_offload_files_are_never_paired_with_another_ranks_shard(
    tmp_path, monkeypatch, capfd, by_local_rank
):
    def files(rank):
        number = rank % PER_NODE if by_local_rank else rank
        return (*own_files(rank), f"zero/offloaded_tensors/rank{number:02}/0.tensor.swp")

    def write(path, *args, real=light.write):
        path.parent.mkdir(parents=True, exist_ok=True)
        real(path, *args)

    def run(order, **settings):
        folders = [tmp_path / f"disk{name}" for name in order]
        return LightJob(folders, (0, 1), tmp_path / "log", **settings).run()

    monkeypatch.setattr(light, "own_files", files)
    monkeypatch.setattr(light, "write", write)
    assert not any(run("01", steps=(1,)))
    assert not any(run("01"))
    assert run("10") == [int(by_local_rank)] * 4
    assert ("the nodes are in another order" in capfd.readouterr().err) == by_local_rank


def test_a_list_of_files_may_be_longer_than_the_store_takes_in_one_request():
    shard = "global_step8/zero_pp_rank_{}_mp_rank_00_optim_states.pt"
    files = [shard.format(rank) for rank in range(160_000)]  # 10 MB
    server = socket.create_server(("127.0.0.1", 0))
    port, host = server.getsockname()[1], Store.host(server)
    store = Store.connect("127.0.0.1", port)
    store.set(key := Key[object]("files"), files)
    assert store.get(key) == store.fetch(key) == files
    del host
