"""Turns a Dockerfile and its context into a build's request. It runs in the client, on any OS."""
