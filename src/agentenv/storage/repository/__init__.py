"""What nodes share: a directory or a bucket of layers and commits. docs/formats.md describes it."""
