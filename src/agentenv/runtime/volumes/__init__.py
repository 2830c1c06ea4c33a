"""Directories that outlive sandboxes, and that several can mount at once."""
