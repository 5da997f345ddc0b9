"""`liger-dist check`: hold a fused model against the stock one, before a long run depends on it."""
