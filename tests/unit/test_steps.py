"""What follows a step of the srun wrapper, and which nodes and flags the next one gets."""

from dataclasses import replace

import pytest

from launch_safe.launcher import wrapper_link
from launch_safe.launcher.command import Options
from launch_safe.protocol import codec
from launch_safe.protocol import variables as names
from launch_safe.protocol.attempt import ExceptionReport, Failure
from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.protocol.plan import DistributedFlags, Request
from launch_safe.protocol.steps import Outcome, StepStart, StepState
from launch_safe.submit import limits, sbatch, srun
from launch_safe.submit.args import parse
from launch_safe.submit.limits import Limits
from launch_safe.submit.step_nodes import StepNodes
from launch_safe.submit.step_policy import StepEnd, decide

RUNNING = StepState(attempt=0, max_restarts=1)
JOB = "SLURM_JOB_ID=7 SLURM_JOB_NODELIST=n[1-4] SLURM_JOB_NUM_NODES=4"


def variables(text):
    return dict(word.split("=", 1) for word in text.split())


@pytest.mark.parametrize(
    ("state", "end", "expected"),
    [
        ({}, {}, "step 1 ab 1"),
        ({"outcome": Outcome.LOST}, {"spares": "c"}, "step 1 ab 1"),
        ({"faults": {"a": 2}}, {"spares": "c"}, "step 1 bc 1"),
        ({"faults": {"a": 2}}, {"min_nodes": 1}, "step 1 ba 1"),
        ({"restarts": 1}, {}, "requeue 1  0"),
        ({"for_good": True}, {}, "exit 1  0"),
        ({"for_good": True}, {"lost": "a", "spares": "c"}, "exit 1  0"),
        ({"restarts": 1, "no_requeue": "off"}, {}, "exit 1  0"),
        ({"restarts": 1}, {"lost": "a", "spares": "cd"}, "step 1 bc 1"),
        ({}, {"lost": "ac", "spares": "cd"}, "step 1 bd 0"),
        ({}, {"lost": "c", "spares": "c"}, "step 1 ab 1"),
        ({}, {"lost": "a", "spares": "c", "min_nodes": 1}, "step 1 bc 0"),
        ({}, {"lost": "a", "min_nodes": 1}, "step 1 b 0"),
        ({}, {"lost": "ab", "min_nodes": 1}, "requeue 1  0"),
        ({}, {"lost": "a"}, "requeue 1  0"),
        ({"no_requeue": "off"}, {"lost": "a"}, "exit 1  0"),
        ({"outcome": Outcome.SILENT, "code": 3}, {}, "exit 3  0"),
        ({"outcome": Outcome.SILENT, "code": 3}, {"lost": "b", "spares": "c"}, "step 1 ac 0"),
        ({"outcome": Outcome.MOVE, "restarts": 1, "faults": {"b": 2}}, {"spares": "c"}, "step 0 ac 1"),
        ({"attempt": -1}, {"reported": False}, "step 1 ab 1"),
        ({"attempt": -1}, {"reported": False, "code": 143}, "exit 143  0"),
        ({"attempt": -1}, {"reported": False, "code": 9}, "exit 9  0"),
        ({"attempt": -1, "restarts": 1}, {"reported": False}, "exit 137  0"),
        ({}, {"reported": False, "code": 1, "number": 1}, "step 1 ab 1"),
        ({}, {"reported": False, "code": 0, "number": 1}, "exit 0  0"),
        ({"no_requeue": "off"}, {"code": 0, "lost": "ab"}, "exit 1  0"),
    ],
)  # fmt: skip
def test_what_follows_a_step(state, end, expected):
    given = {"code": 137, "nodes": "ab", "spares": "", "lost": ""} | end
    given = {key: tuple(value) if isinstance(value, str) else value for key, value in given.items()}
    made = decide(StepEnd(state=replace(RUNNING, **state), **given))
    assert f"{made.action.value} {made.code} {''.join(made.nodes)} {made.restarts}" == expected


@pytest.mark.parametrize(
    ("words", "env", "expected"),
    [
        ("--spare-nodes 1 --min_nodes=2 --max_restarts 3 t.py", "", Limits(1, 2, 3)),
        ("--cpu t.py --spare-nodes x --requeue", "", Limits()),
        ("--requeue -m train --min-nodes 2", "", Limits(requeue=True)),
        ("--spare-nodes 0 t.py", "LAUNCH_SAFE_SPARE_NODES=1 LAUNCH_SAFE_MIN_NODES=2", Limits(0, 2)),
        ("--max-requeues 3 t.py", "LAUNCH_SAFE_REQUEUE=true", Limits(requeue=True, max_requeues=3)),
    ],
)
def test_the_wrapper_reads_the_launchers_flags_and_not_the_scripts(words, env, expected):
    assert limits.read(words.split(), variables(env)) == expected


def step(flags, env, asked, nodes=None):
    place = StepNodes(srun.parse_flags("srun", flags.split()), variables(f"{JOB} {env}"), asked)
    made = place.components(nodes or place.first, bool(nodes))
    return " ".join(srun.words_of(made)), " ".join(place.spares)


@pytest.mark.parametrize(
    ("flags", "env", "asked", "nodes", "expected", "spares"),
    [
        ("-c2", "", Limits(), None, "-c2", ""),
        ("-N1", "", Limits(), ["n3"], "-N1 --nodelist=n3", ""),
        ("", "", Limits(1), None, "--overlap --nodes=3 --nodelist=n1,n2,n3", "n4"),
        ("-N2 -x n1", "", Limits(1), None, "-xn1 --overlap --nodes=2 --nodelist=n2,n3", "n4"),
        ("-w n[2-3] --exclusive", "", Limits(1), None, "--exact --overlap --nodes=1 --nodelist=n2", "n3"),
        ("", "SLURM_NTASKS=8", Limits(None, 1), ["n1"], "--overlap --nodes=1 --nodelist=n1 --ntasks=2", ""),
    ],
)  # fmt: skip
def test_a_step_names_its_nodes(flags, env, asked, nodes, expected, spares):
    assert step(flags, env, asked, nodes) == (expected, spares)


@pytest.mark.parametrize(
    ("flags", "asked", "advice"),
    [
        ("", Limits(4), "leaves none of the job's 4 nodes"),
        ("", Limits(1, 4), "--min-nodes 4 is more than the 3 nodes"),
        ("-n6", Limits(1), "Use --ntasks-per-node"),
        ("-G8", Limits(1), "Use --gpus-per-node"),
        ("-N2-3", Limits(1), "a range of nodes"),
        ("-N1 : -N1", Limits(None, 1), "heterogeneous"),
    ],
)
def test_limits_that_do_not_fit_the_step_are_refused(flags, asked, advice):
    with pytest.raises(LaunchError, match=advice):
        step(flags, "", asked)


@pytest.mark.parametrize(
    ("line", "count"),
    [
        ("-N3 -- t.py", 0),
        ("-N3 -- --spare-nodes 0 t.py --min-nodes 1", 0),
        ("-N3 -- --spare-nodes 1 t.py", 1),
        ("-N3 --min_nodes=1 -- t.py", 1),
        ("-N3 --no-kill -- --min-nodes 1 t.py", 1),
    ],
)
def test_only_a_job_that_can_go_on_without_a_node_gets_no_kill(line, count):
    assert sbatch.render(parse("sbatch", line.split()), {}).count("#SBATCH --no-kill") == count


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("-N2 -- --spare-nodes 2 t.py", "raise -N"),
        ("-- --spare-nodes 1 t.py", "raise -N"),
        ("-N3 -n4 -- --spare-nodes 1 t.py", "--ntasks-per-node"),
        ("-N2 -- --spare-nodes -1 t.py", "0 or more"),
        ("-N2 -- --min-nodes 0 t.py", "1 or more"),
        ("-N2 --gpus 4 -- --min-nodes 1 t.py", "Use --gpus-per-node"),
        ("-N2 : -N1 -- --min-nodes 1 t.py", "nodes of one kind"),
    ],
)
def test_sbatch_refuses_limits_before_the_job_waits_in_the_queue(line, advice):
    with pytest.raises(LaunchError, match=advice):
        sbatch.render(parse("sbatch", line.split()), {})


@pytest.fixture
def in_step(monkeypatch):
    def enter(job="7", **more):
        monkeypatch.setenv("SLURM_JOB_ID", "7")
        monkeypatch.setenv(names.STEP_START, codec.dumps(StepStart(job, "", "", 0, "", **more)))

    return enter


@pytest.mark.parametrize(
    ("flags", "config", "expected"),
    [
        ((24, 3), (), ((16, 2), ())),
        ((), (24, 3), ((), (16, 2))),
        ((), (6, 1), ((), (6, 1))),
    ],
)
def test_counts_for_the_whole_job_shrink_with_it(in_step, flags, config, expected):
    in_step(nodes=2, full_size=3)
    request = wrapper_link.shrunk(Request(DistributedFlags(*flags), DistributedFlags(*config)))
    assert request == Request(*(DistributedFlags(*each) for each in expected))


def test_a_launcher_refuses_limits_that_its_wrapper_has_missed(in_step):
    in_step()
    with pytest.raises(LaunchError, match="Give them before the `--`"):
        wrapper_link.attach(Options(spare_nodes=1), 0)


def test_limits_without_a_wrapper_of_this_job_get_a_warning(in_step, capfd):
    in_step(job="6")
    wrapper_link.attach(Options(spare_nodes=1), 0)
    assert "have no effect here" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("code", "error", "counts"),
    [
        (137, {}, True),
        (139, {}, True),
        (134, {"type": "c10::Error"}, True),
        (134, {"type": "c10::DistBackendError", "timed_out": True}, False),
        (134, {"collateral": True}, False),
        (1, {"type": "ValueError"}, False),
        (139, {"type": "ValueError"}, False),
        (3, {}, False),
        (255, {}, False),
    ],
)
def test_which_deaths_count_against_a_node(code, error, counts):
    assert Failure(0, "n1", "", code, "", ExceptionReport(**error)).may_be_nodes_fault == counts
