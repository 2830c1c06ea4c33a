"""Publishes a node's snapshots to its repository, and fetches those of other nodes."""
