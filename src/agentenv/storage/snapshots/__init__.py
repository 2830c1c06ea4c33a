"""Snapshots: their manifests, their layers' lives, and the names users give them."""
