"""Docker's Engine API, served on the client's machine by a client of the server."""
