"""What a node downloads once: the guest kernel, the base disk and Firecracker."""
