"""The commands and their flags. Only those in `node` load anything of the server."""
