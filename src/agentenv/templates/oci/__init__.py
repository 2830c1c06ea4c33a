"""OCI images: registries, archives, and conversion to and from disks."""
