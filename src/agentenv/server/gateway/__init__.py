"""One address for a whole cluster. It holds no state, so any number can run."""
