import contextlib
import fcntl
import json
import os
import re
import select
import subprocess
import termios
import time

import pytest
from harness.server import AENV, clean_environment


class Terminal:
    """A command whose controlling terminal is a pty."""

    def __init__(self, command, environment):
        self.master, self.slave = os.openpty()
        self.resize(100, 30)
        self.modes = termios.tcgetattr(self.slave)
        self.screen, self._seen = "", 0
        self.process = subprocess.Popen(
            command,
            env=environment | {"TERM": "xterm"},
            **dict.fromkeys(("stdin", "stdout", "stderr"), self.slave),
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )

    def resize(self, columns, rows):
        termios.tcsetwinsize(self.master, (rows, columns))

    def type(self, keys):
        os.write(self.master, keys.encode())

    def _read(self, seconds):
        if is_ready := select.select([self.master], [], [], seconds)[0]:
            self.screen += os.read(self.master, 1 << 16).decode(errors="replace")
        return is_ready

    def expect(self, pattern):
        deadline = time.monotonic() + 120
        while not (found := re.compile(pattern).search(self.screen, self._seen)):
            assert time.monotonic() < deadline, self.screen
            assert self._read(0.1) or self.process.poll() is None or self._read(0), self.screen
        self._seen = found.end()
        return found

    def finish(self):
        """Its status. It must have left the terminal as it found it."""
        deadline = time.monotonic() + 120
        while self._read(0.05) or self.process.poll() is None or self._read(0):
            assert time.monotonic() < deadline, self.screen
        assert termios.tcgetattr(self.slave) == self.modes
        assert "Traceback" not in self.screen
        return self.process.returncode

    def close(self):
        os.close(self.master)
        os.close(self.slave)


class Aenv:
    def __init__(self, home, stack, **variables):
        self._home, self._stack, self._variables = home, stack, variables
        self.environment = clean_environment(XDG_CONFIG_HOME=home, **variables)

    def using(self, **variables):
        return Aenv(self._home, self._stack, **self._variables | variables)

    def attempt(self, *arguments, input="", **options):
        command, is_text = [*AENV, *map(str, arguments)], isinstance(input, str)
        options |= {"input": input, "text": is_text, "capture_output": True, "timeout": 500}
        return subprocess.run(command, env=self.environment, **options)

    def __call__(self, *arguments, **options):
        result = self.attempt(*arguments, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def json(self, *arguments):
        return json.loads(self(*arguments))

    def complaint(self, *arguments, status=1, **options):
        result = self.attempt(*arguments, **options)
        assert (result.returncode, result.stdout) == (status, ""), result.stderr
        (line,) = result.stderr.splitlines()
        assert line.startswith("aenv: ")
        return line

    def _owned(self, process):
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process

    def spawn(self, *arguments):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [*AENV, *map(str, arguments)]
        return self._owned(subprocess.Popen(command, env=self.environment, text=True, **pipes))

    def terminal(self, *arguments):
        terminal = Terminal([*AENV, *map(str, arguments)], self.environment)
        self._stack.callback(terminal.close)
        self._owned(terminal.process)
        return terminal

    def screen(self, *arguments):
        terminal = self.terminal(*arguments)
        assert terminal.finish() == 0, terminal.screen
        return terminal.screen


@pytest.fixture
def offline(tmp_path):
    """The command, with no credentials."""
    with contextlib.ExitStack() as stack:
        yield Aenv(tmp_path / "config", stack)


@pytest.fixture
def aenv(server, offline):
    return offline.using(**server.exports)
