"""Keeps a group of real processes, over gloo, that run one check after another."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from tests.support.paths import ROOT

ENV = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
SECONDS = 240  # that one check may take


class Ranks:
    """Starting ranks takes longer than most checks, so they stay until one fails or kills them.

    `hosts` has a command prefix for each rank, and `store` is where such ranks meet.
    """

    def __init__(self, size, hosts=None, store=None):
        self._hosts, self._store, self._processes = hosts or [[]] * size, store, []

    def _start(self):
        self._folder = tempfile.TemporaryDirectory()
        self._logs = [Path(self._folder.name, f"{k}.log") for k in range(len(self._hosts))]
        store = self._store or f"file://{self._folder.name}/store"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        for k, host in enumerate(self._hosts):
            arguments = store, str(k), str(len(self._hosts))
            command = [*host, sys.executable, "-m", "tests.support.ranks", *arguments]
            with self._logs[k].open("w") as log:
                rank = subprocess.Popen(command, cwd=ROOT, env=ENV, stderr=log, **pipes)
            self._processes.append(rank)

    def _kill(self):
        for rank in self._processes:
            rank.kill()

    def run(self, check, folder, killed=False):
        """Run a check on all ranks. With `killed`, rank 0 must die in it, and the others end."""
        if not self._processes:
            self._start()
        watchdog = threading.Timer(SECONDS, self._kill)
        watchdog.start()
        try:
            for rank in self._processes:
                print(check, folder, file=rank.stdin, flush=True)
            answers = [rank.stdout.readline() for rank in self._processes]
        except BaseException:
            self._kill()
            self.close()
            raise
        finally:
            watchdog.cancel()
        if killed or set(answers) != {"passed\n"}:
            codes, logs = self.close()
            assert killed and codes == [-signal.SIGKILL, *[0] * (len(codes) - 1)], logs

    def close(self):
        """Let the ranks end, and return their exit codes and the end of what each has printed."""
        if not self._processes:
            return [], ""
        try:
            for rank in self._processes:
                rank.stdin.close()
            codes = [rank.wait(SECONDS) for rank in self._processes]
        finally:
            self._kill()
            self._processes = []
        with self._folder:
            logs = [f"rank {k}:\n{x.read_text()[-3000:]}" for k, x in enumerate(self._logs)]
        return codes, "\n".join(logs)
