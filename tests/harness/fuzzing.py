"""Fuzzes one of harness.parsers: give its name, a directory, and libFuzzer's arguments."""

import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(["agentenv", "e2b_dockerfile_utils", "tarfile"]):
    from harness.parsers import TARGETS

name, corpus, *arguments = sys.argv[1:]
run, seeds = TARGETS[name]
for number, seed in enumerate(seeds()):
    Path(corpus, f"seed-{number}").write_bytes(seed)
atheris.Setup([sys.argv[0], corpus, *arguments], atheris.instrument_func(lambda data: run(data)))
atheris.Fuzz()
