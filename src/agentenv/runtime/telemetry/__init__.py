"""What is recorded about sandboxes: their events, console, commands and resource use."""
