"""Builds templates."""
