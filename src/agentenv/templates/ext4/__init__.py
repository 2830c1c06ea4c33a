"""Turns tar archives into ext4 and back, with no mount, in a process that has no privileges."""
