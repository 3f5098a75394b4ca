"""Plain-torch reference implementations: the test oracle, and what runs wherever Triton does not."""
