"""`aenv build`: from a Dockerfile and its context to a request for a build."""
