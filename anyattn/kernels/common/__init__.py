"""Kernels and tables that are not one attention backend's own."""
