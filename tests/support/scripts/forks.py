"""Several processes for the price of one import, with their steps in a forced order."""

import json
import multiprocessing
import os

_context = multiprocessing.get_context("fork")


class Fork:
    def __init__(self, function, *args):
        self._pipe, theirs = _context.Pipe()

        def run():
            global _parent
            _parent = theirs
            os.setpgid(0, 0)
            try:
                theirs.send(function(*args))
            except Exception as error:
                theirs.send(f"{type(error).__name__}: {error}")

        self.process = _context.Process(target=run, daemon=True)
        self.process.start()
        theirs.close()

    def next(self):
        """Its next pause, or its result or error."""
        assert self._pipe.poll(90)
        return self._pipe.recv()

    def resume(self):
        self._pipe.send(None)
        return self.next()


def pause():
    _parent.send("paused")
    _parent.recv()


def pause_once(owner, name, when=lambda *args: True):
    """Before the first call for which `when` holds."""
    original = getattr(owner, name)

    def paused(*args, **kwargs):
        if when(*args):
            setattr(owner, name, original)
            pause()
        return original(*args, **kwargs)

    setattr(owner, name, paused)


def report(*cases):
    print(json.dumps({case.__name__: case() for case in cases}))
