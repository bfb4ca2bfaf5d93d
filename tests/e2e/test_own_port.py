"""A script may put its process group on a port of its own, as it can under plain srun."""

import pytest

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
# Rank 0 is late for each of two groups on one port.
LATE = """\
import os, time, torch.distributed as dist
rank = int(os.environ["RANK"])
for delays in ((9, 0), (2, 1)):
    time.sleep(delays[rank])
    dist.init_process_group("gloo", init_method="tcp://localhost:29456", rank=rank, world_size=2)
    dist.barrier()
    dist.destroy_process_group()
"""


def test_group_on_a_port_of_the_scripts_own(local):
    local.write("own.py", SCRIPT)
    line = "launch-safe --preload --num_processes 2 --hang-timeout 10 own.py"
    assert len(local.run(line).lines("joined twice")) == 2


@pytest.mark.matrix
@pytest.mark.parametrize("any_stack", [None, "torch-2.1"], indirect=True)
def test_late_rank_0_is_named_and_waited_for(local, any_stack):
    if any_stack:
        local.use(any_stack)
    local.write("own.py", LATE)
    result = local.run("launch-safe --preload --num_processes 2 --hang-warning 2 own.py")
    assert "is in `<module>`; rank 1" in result.text and "waits for other ranks" in result.text
    assert not result.lines("Interrupted system call")


@pytest.mark.matrix
def test_own_port_on_two_nodes(site):
    site.write("own.py", SCRIPT.replace("localhost", "n1"))
    line = "srun -N2 -w n[1-2] launch-safe --preload --hang-warning 5 --hang-timeout 10 own.py"
    assert len(site.run(line).lines("joined twice")) == 2
