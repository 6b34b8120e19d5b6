"""Triton and Gluon kernels. Importing a module of this package imports Triton."""
