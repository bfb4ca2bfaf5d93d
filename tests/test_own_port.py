"""A script may put its process group on a port of its own, as it can under plain srun."""

import socket

from launch_safe.guards import own_port

SCRIPT = """\
import os, torch.distributed as dist
rank = int(os.environ["RANK"])
dist.init_process_group("gloo", init_method="tcp://localhost:29456", rank=rank, world_size=2)
dist.barrier()
dist.destroy_process_group()
os.environ["MASTER_PORT"] = "29457"
dist.init_process_group("gloo")
dist.barrier()
print("joined twice")
"""


def test_group_on_a_port_of_the_scripts_own(local):
    local.write("own.py", SCRIPT)
    line = "launch-safe --preload --num_processes 2 --hang-timeout 10 own.py"
    assert len(local.run(line).lines("joined twice")) == 2


def test_port_that_is_served_already_is_left_alone():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        assert not own_port._is_free_here("localhost", port)
    assert own_port._is_free_here("localhost", port)
