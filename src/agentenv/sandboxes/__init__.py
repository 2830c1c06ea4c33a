"""The life of a sandbox: checkpoint, restore, and everything made of the two."""
