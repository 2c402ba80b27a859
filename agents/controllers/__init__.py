"""The built-in controllers, which decide all requests of a slot at once."""
