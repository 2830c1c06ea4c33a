"""Lets `python -m agentenv` stand for the command `aenv`."""

from agentenv.cli.main import main

main()
