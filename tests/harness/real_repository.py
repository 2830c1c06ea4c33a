"""Fetches a real Python project and its test runner, before the tests lose the network."""

from agentenv.host import durable
from harness.fetch import CACHE, pip

# Janne Vanhala's inflection (MIT) is one module, and its sdist has its pytest suite.
VERSION = "0.5.1"
DOWNLOADS = CACHE / "real-repository"
SDIST = DOWNLOADS / f"inflection-{VERSION}.tar.gz"

if __name__ == "__main__" and not DOWNLOADS.exists():
    with durable.creating(DOWNLOADS) as target:
        download = "download", "--dest", target
        pip(*download, "--no-deps", "--no-binary=inflection", f"inflection=={VERSION}")
        pip(*download, "--python-version=3.11", "--only-binary=:all:", "pytest==9.2.0")
