"""The database that records snapshots, templates and sandboxes."""
