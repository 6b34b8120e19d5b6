"""Every private or version-dependent name of torch and Triton. It imports nothing else of the package."""
