"""What each graph keeps from its forward for its backward, and how large that is."""
