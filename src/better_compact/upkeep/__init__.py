"""Looking after the store: what it holds, what may go, and whether it is sound."""
