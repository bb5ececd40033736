"""The penalty interface, its implementations, and the registry that names them."""
