"""The commands and their flags, in one module for each subject."""
