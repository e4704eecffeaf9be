"""What the probes know about the graphs and the traces that are under way."""
