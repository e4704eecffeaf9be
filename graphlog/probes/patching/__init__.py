"""How a patch is applied to PyTorch, kept from harming it, and undone."""
