"""One module for each place where PyTorch decides something. Each has a table of patches."""
