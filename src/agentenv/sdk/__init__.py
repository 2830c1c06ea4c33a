"""What E2B's SDK lacks, for its `Sandbox` objects."""
