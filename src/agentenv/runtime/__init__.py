"""Runs sandboxes. Start reading at `service.py`."""
