"""A thread that dies is reported by name."""

from launch_safe.util import threads


def fail(error):
    def work():
        raise error

    threads.start_thread("owner.task", work).join()


def test_a_thread_that_dies_is_named(capfd):
    fail(KeyError("odd"))
    assert "thread owner.task has died: KeyError('odd')" in capfd.readouterr().err


def test_a_thread_whose_store_has_closed_ends_in_silence(capfd):
    fail(threads.Closed())
    assert not capfd.readouterr().err
