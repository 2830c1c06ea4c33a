"""All that is stored: the catalog, layers, snapshots, the cache and the repository."""
