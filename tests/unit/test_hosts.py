"""Host lists and hostfiles."""

import pytest

from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.topology.hosts import expand_hostlist, parse_hostfile


def test_host_list_keeps_order_and_padding():
    assert expand_hostlist("z[09-10],a,r[1-2]n[3,1]") == "z09 z10 a r1n3 r1n1 r2n3 r2n1".split()


@pytest.mark.parametrize(
    "text", ["n[1-", "n]", "n[3-1]", "n[a]", "n[]", "n[1-999999999]", "a[1-999]b[1-999]"]
)
def test_bad_host_list_is_refused(text):
    with pytest.raises(LaunchError, match="host list"):
        expand_hostlist(text)


@pytest.mark.parametrize("text", ["n" + "[1-65536]" * 9999, "n" * 99999 + "[1-65536]"], ids=len)
def test_huge_host_list_is_refused(text):
    with pytest.raises(LaunchError, match="more than"):
        expand_hostlist(text)


def test_what_deepspeed_and_open_mpi_let_pass_in_a_hostfile():
    text = "n1 slots=8 a100\nn2 slots=4,\n/* a\nb */ u@n3 cpu=2 // c\n^n4\nn4\nfd00::1 slots=2"
    assert parse_hostfile(text, "f") == {"n1": 8, "n2": 4, "u@n3": 2, "fd00::1": 2}


def test_hostfile_spellings():
    text = "# hosts\r\nn1\tslots=2 max_slots=4  # first\r\n\r\nn2:3\nn3\nn3\nn4 slots = '2'\nn5 slots=0"
    assert parse_hostfile(text, "f") == {"n1": 2, "n2": 3, "n3": 2, "n4": 2}


@pytest.mark.parametrize("line", ["n2 slots=two", "-oProxyCommand=x slots=1", "n2 8"])
def test_bad_hostfile_names_the_line(line):
    with pytest.raises(LaunchError, match="f, line 2"):
        parse_hostfile(f"n1 slots=1\n{line}\n", "f")
