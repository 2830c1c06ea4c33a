"""The network namespace that each sandbox lives in."""
