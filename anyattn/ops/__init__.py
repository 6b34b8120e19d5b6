"""The public functions: they pick the platform and hand it the call."""
