"""The node's cache of layers that are kept in a repository or a registry."""
