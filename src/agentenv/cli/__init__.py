"""The `aenv` command. Only `doctor`, `serving` and `repository` load the server or need Linux."""
