"""Plain text for a terminal, with one module for each command."""
