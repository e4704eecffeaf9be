"""What graphlog needs in order to live inside someone else's process without disturbing it."""
