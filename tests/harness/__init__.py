"""What the tests run on: real servers, and ways to look at the host."""
