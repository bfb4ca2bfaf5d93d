"""Slurm's host lists expand as the real `scontrol` expands them."""

import random

from launch_safe.topology.hosts import expand_hostlist


def test_host_lists_expand_as_scontrol_does(site):
    lists = ["n[3,1-2]", "gpu[008-011],login", "r[1-2]n[09-10,3]", "a,b,a", "n[99-101]"]
    printed = site.run("; ".join(f"scontrol show hostnames '{text}'" for text in lists)).text
    assert printed.split() == expand_hostlist(",".join(lists))


def test_random_host_lists_expand_as_scontrol_does(site):
    rng = random.Random(0)

    def span():
        low, width = rng.choice([0, 1, 8, 9, 98, 999, rng.randrange(10**6)]), rng.randrange(5)
        high = rng.choice(["", f"-{low + rng.randrange(4):0{rng.choice([0, width])}}"])
        return f"{low:0{width}}{high}"

    def entry():
        words = ["n", "gpu-", "r1n", "a.b_", "N0", "7"]
        ranges = (",".join(span() for _ in range(rng.randint(1, 3))) for _ in range(3))
        parts = [f"{rng.choice(words)}[{text}]" for text in ranges][: rng.randrange(4)]
        return "".join(parts) or rng.choice(words) + rng.choice(["", "01", "9", "-ib"])

    lists = [rng.choice(", ").join(entry() for _ in range(rng.randint(1, 4))) for _ in range(150)]
    site.write("lists", "\n".join(lists) + "\n")
    line = 'while read -r list; do echo $(scontrol show hostnames "$list"); done <lists >hosts'
    site.run(line)
    for text, hosts in zip(lists, (site.folder / "hosts").read_text().split("\n")):
        assert expand_hostlist(text) == hosts.split(), text
