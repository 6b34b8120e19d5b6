"""Takes a checked call to a backend: the route, its plan, and autograd around it."""
