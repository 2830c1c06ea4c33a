"""Moves files, build contexts and TCP streams between this host and a server."""
