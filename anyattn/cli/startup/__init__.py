"""The folder that `anyattn run` puts on PYTHONPATH."""
