"""What each GPU can run, and its tile sizes."""
