"""The Linux host: its features, processes, namespaces and files."""
