"""What a line of the log is: its events, its fields and its values."""
