"""Read installed packages and their compiled files, and predict what the dynamic loader does with them."""
