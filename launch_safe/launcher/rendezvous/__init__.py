"""How the launchers of a job find each other, and notice that one is gone.

The launchers of one job meet at a store that task 0, the lead, hosts.

Each checks in with what it knows of its task. The lead makes the plan and hands each its part,
or the reason for a refusal, so either all launchers start ranks or none does.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from launch_safe.launcher.rendezvous import discovery
from launch_safe.launcher.rendezvous.follower import Follower
from launch_safe.launcher.rendezvous.lead import Lead
from launch_safe.launcher.rendezvous.liveness import Liveness
from launch_safe.launcher.rendezvous.params import RendezvousParams, RendezvousResult
from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.protocol.plan import Plan, Task
from launch_safe.util import network
from launch_safe.util.messages import listed


def join(
    invitation: RendezvousParams, make_plan: Callable[[Sequence[Task]], Plan]
) -> RendezvousResult:
    placement = invitation.placement
    lifelines = Liveness(placement.one_node)
    listener = None
    if placement.task == 0:
        # A launcher on its own needs no port that others can guess.
        ports = invitation.ports if placement.tasks > 1 else [invitation.ports[0], 0]
        listener = network.listen(ports, placement.one_node)
        if listener is None:
            raise LaunchError(f"ports {listed(ports)} are all in use. Pass --main_process_port.")
    elif placement.task is None and network.resolve_here(invitation.address or ""):
        listener = network.listen(invitation.ports[:1], loopback=False)
    with discovery.broadcast(network.own_addresses(), invitation.may_use_mpi) as heard:
        if listener:
            return Lead(invitation, listener, lifelines).gather(make_plan)
        return Follower(invitation, lifelines, heard).join()
