"""From the user's arguments to a model that is ready for requests."""
