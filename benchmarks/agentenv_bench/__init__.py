"""The benchmark: the server beside the stock VMM, in one run."""
