"""Ranks' lines stay whole, and progress bars suit where they go."""

import tqdm
from hypothesis import given
from hypothesis import strategies as st

from launch_safe.launcher import output_pump
from launch_safe.launcher.output_pump import Lines


def relayed(chunks):
    source = Lines(5, thins_bars=True, ends_lines=False)
    return b"".join(source.feed(chunk) + source.overdue() for chunk in chunks) + source.rest()


@given(st.lists(st.binary() | st.sampled_from([b"\r", b"\n", b"\r\n", b"a,b", b"[1:2"])))
def test_other_output_passes_unchanged(chunks):
    assert relayed(chunks) == b"".join(chunks)


class Recorder(list):
    def write(self, text):
        self.append(text.encode())

    def flush(self):
        pass


def nested_bars():
    chunks = Recorder()
    for step in tqdm.trange(50, file=chunks, mininterval=0, desc="outer"):
        if step == 20:
            list(tqdm.trange(50, file=chunks, mininterval=0, leave=False))
            tqdm.tqdm.write("loss 1", file=chunks)
    return chunks


def test_nested_bars_and_the_lines_between_them():
    chunks = nested_bars()
    for pieces in (chunks, [b"".join(chunks)]):
        shown = relayed(pieces).decode().splitlines()
        assert "loss 1" in shown
        assert "50/50" in shown[-1]
        assert len(shown) <= 6


def test_a_long_bar_shows_now_and_then(monkeypatch):
    monkeypatch.setattr(output_pump, "BAR_INTERVAL", 0)
    assert b" 10/50 " in relayed(nested_bars())
