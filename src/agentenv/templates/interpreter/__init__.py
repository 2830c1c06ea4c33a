"""The `code-interpreter-v1` template. `server.py` runs in its guests, and never on the host."""
