"""Running a portable graph, for the self-check and the engines."""
