"""What guests are made from: the kernel and root file systems."""
