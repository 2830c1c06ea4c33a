"""The data plane: E2B's protocol for a sandbox's commands, files and ports."""
