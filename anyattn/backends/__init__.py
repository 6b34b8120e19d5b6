"""One module per implementation, named as the backend and exporting `backend`."""
