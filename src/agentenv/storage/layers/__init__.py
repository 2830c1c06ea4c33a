"""Disks and memory as stacks of overlaybd layers, served by blockd."""
