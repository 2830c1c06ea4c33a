"""Fits sandboxes into the host: admission, pools of ready VMs, and memory reclaim."""
