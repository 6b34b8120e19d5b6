"""One package per kind of hardware, each exporting `platform` and importable on any machine."""
