"""Other libraries' interfaces, written on the public functions."""
