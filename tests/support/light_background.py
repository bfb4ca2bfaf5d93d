"""Light ranks that save in the background, through the real buffer and writer process.

Each node's writer process is one more member of the job, numbered after the ranks. The test process
stands in for the launchers: it announces deaths, and tells a writer when its ranks have ended.
"""

import contextlib
import functools
import os
import secrets
import socket
import tempfile
from dataclasses import dataclass
from pathlib import Path

from light import PER_NODE, LightJob, write

from launch_safe.background import client, formats, writer  # noqa: F401  Not in every fork.
from launch_safe.background.buffer import Source
from launch_safe.protocol import codec, ranks, variables
from launch_safe.protocol.background import Format, Part, identity
from launch_safe.protocol.checkpoint import Cleanup
from launch_safe.protocol.config import RankConfig, WriterAddress
from launch_safe.runtime import background, session

RANK_DIED, WRITER_DIED = b"r", b"w"


@dataclass
class BackgroundJob(LightJob):
    def writer_of(self, node):
        return self.size + node

    def run(self, *args, **kwargs):
        with contextlib.ExitStack() as self._stack:
            return super().run(*args, **kwargs)

    def _members(self, port):
        self._listeners, self._inputs = [], []
        for _ in self.folders:
            listener = self._stack.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(f"\0light-{secrets.token_hex(8)}")
            listener.listen()
            self._listeners.append(listener)
            self._inputs.append([*map(self._stack.enter_context, socket.socketpair())])
        writers = (functools.partial(self._writer, n, port) for n in range(len(self.folders)))
        yield from (*super()._members(port), *writers)
        for listener in self._listeners:  # So that nobody connects to a dead writer.
            listener.close()

    def _ended(self, number, codes, deaths):
        if codes[number]:
            os.write(deaths, RANK_DIED if number < self.size else WRITER_DIED)
        node = number // PER_NODE
        if number < self.size and all(node * PER_NODE + n in codes for n in range(PER_NODE)):
            self._inputs[node][1].send(b"\n")

    def _announce(self, store, news):
        if news == RANK_DIED:
            store.set(ranks.DIED, True)
        elif news == WRITER_DIED:
            store.set(ranks.WRITER_DIED, "its host")
        super()._announce(store, news)

    def _join(self, node, port):
        address = WriterAddress(self._listeners[node].getsockname().decode(), identity())
        told = RankConfig(self._config(node, port), background_saves="on", writer=address)
        os.environ[variables.CONFIG] = codec.dumps(told)
        own = os.dup(self._listeners[node].fileno())
        for listener in self._listeners:
            listener.close()
        return own

    def _writer(self, node, port):
        number, leave = self.writer_of(node), os._exit
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        os.dup2(self._inputs[node][0].fileno(), 0)
        os._exit = lambda code: (self.note(calls=self.calls, rank=number), leave(code))
        self._count_calls(number)
        writer.main(self._join(node, port))

    def _rank(self, rank, port):
        os.environ["RANK"] = str(rank)
        os.close(self._join(rank // PER_NODE, port))
        super()._rank(rank, port)

    def _save(self, save, names, text):
        taken = []
        offer = background.Offer(lambda pending: contextlib.nullcontext(taken.append(pending)), ())
        with session.staged(save, offer) as folder, tempfile.TemporaryDirectory() as scratch:
            (pending,) = taken
            for name in names:
                write(draft := Path(scratch, Path(name).name), text, self.padding)
                data = draft.read_bytes()
                (folder / name).parent.mkdir(exist_ok=True)
                blocks = pending.copy([("", Source(data, 0, len(data)))])
                pending.defer(pending.takes(folder / name), [Part(Format.BYTES, blocks)])
        self.note(handed_over=text)
        background.after_commit(lambda: self.note(committed=text))
        background.clean_up(save, Cleanup(limit=self.limit))

    def _finish(self):
        background.finish()
