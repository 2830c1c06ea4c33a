"""The host's end of envd's protocol. Everything a guest sends is untrusted."""
