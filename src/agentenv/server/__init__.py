"""The HTTP server of a node, and the gateway of a cluster."""
