"""Plain-torch twins: the test oracle, and what runs wherever Triton does not."""
