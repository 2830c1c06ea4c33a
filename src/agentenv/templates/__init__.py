"""Builds templates from images and Dockerfiles."""
