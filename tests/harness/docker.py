"""`aenv docker` as a process, and Docker's real clients pointed at it."""

import contextlib
import os
import re
import signal
import subprocess
import tempfile
from pathlib import Path

import docker
import httpx

from harness.fetch import DOCKER_CLIENTS
from harness.server import AENV, clean_environment


class Engine:
    """One `aenv docker`. Several that are given the same directory share their containers."""

    def __init__(self, server, directory, *flags):
        self.server, self.directory = server, directory
        # A guest of the usual size needs no boot of its own.
        self._flags = "--memory", "1024", *flags
        self._log = directory / "engine.log"
        plugins = directory / "docker" / "cli-plugins"
        if not plugins.exists():
            plugins.mkdir(parents=True)
            self.use_compose(DOCKER_CLIENTS / "docker-compose")
        self.environment = clean_environment(
            **server.exports,
            HOME=directory,
            XDG_STATE_HOME=directory / "state",
            DOCKER_CONFIG=plugins.parent,
            PATH=f"{DOCKER_CLIENTS}:{os.environ['PATH']}",
        )
        self.socket = Path(tempfile.mkdtemp(dir=directory), "s")

    def use_compose(self, program):
        plugin = self.directory / "docker" / "cli-plugins" / "docker-compose"
        plugin.unlink(missing_ok=True)
        plugin.symlink_to(program)

    def start(self):
        command = [*AENV, "docker", "--socket", self.socket, *self._flags]
        with self._log.open("a") as log:
            self.process = subprocess.Popen(
                command, env=self.environment, stdout=subprocess.PIPE, stderr=log, text=True
            )
        for _ in range(2):
            name, _, value = (
                self.process.stdout.readline().strip().removeprefix("export ").partition("=")
            )
            assert name, self._log.read_text()
            self.environment[name] = value
        self.client = docker.DockerClient(self.environment["DOCKER_HOST"], timeout=600)
        return self

    def stop(self, number=signal.SIGTERM):
        self.client.close()
        self.process.send_signal(number)
        self.process.communicate(timeout=300)

    def restart(self, number):
        self.stop(number)
        return self.start()

    def close(self):
        if self.process.poll() is None:
            self.stop()
        print(self._log.read_text())
        assert not re.search("Traceback|Task was destroyed", self._log.read_text())

    def request(self, method, path, **arguments):
        with httpx.Client(transport=httpx.HTTPTransport(uds=str(self.socket)), timeout=600) as http:
            return http.request(method, f"http://docker{path}", **arguments)

    def attempt(self, *command, input="", cwd=None):
        """Run one of the real clients."""
        options = {"input": input, "text": True, "capture_output": True, "timeout": 1100}
        command = [str(DOCKER_CLIENTS / command[0]), *map(str, command[1:])]
        return subprocess.run(command, env=self.environment, cwd=cwd or self.directory, **options)

    def run(self, *command, **options):
        done = self.attempt(*command, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    def __call__(self, *arguments, **options):
        """Run the `docker` command, and return what it prints."""
        return self.run("docker", *arguments, **options)


@contextlib.contextmanager
def serving(server, directory, *flags):
    with contextlib.closing(Engine(server, directory, *flags).start()) as engine:
        yield engine
