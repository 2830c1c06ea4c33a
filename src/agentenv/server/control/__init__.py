"""The control plane: one router for each resource."""
