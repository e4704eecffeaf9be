"""Which code holds the memory between forward and backward."""
