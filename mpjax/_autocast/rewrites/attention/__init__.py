"""Running each attention as one operation."""
