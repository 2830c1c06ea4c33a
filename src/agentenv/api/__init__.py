"""E2B's control plane and sandbox protocol, over HTTP."""
