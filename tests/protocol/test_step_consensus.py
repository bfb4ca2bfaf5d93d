"""Ranks agree on the step at which they act."""

import socket
import threading

from launch_safe.distributed.step_consensus import StepConsensus
from launch_safe.distributed.store import Store
from launch_safe.protocol import ranks


def test_all_ranks_get_the_action_at_the_same_step():
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    host, stopped = Store.host(listener), {}

    def rank(number):
        consensus, step = StepConsensus(Store.connect("127.0.0.1", port), number, ""), 0
        while True:
            together.wait()
            step += 1
            if consensus.step(int(number == 3 and step > 100), lambda request, _: request):
                stopped[number] = step
                return

    together = threading.Barrier(4, timeout=20)
    threads = [threading.Thread(target=rank, args=(number,)) for number in range(4)]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    assert len(stopped) == 4
    assert len(set(stopped.values())) == 1
    assert not host.has(ranks.POLLED_DECISION.of(20))  # A hundred steps took a few keys.
