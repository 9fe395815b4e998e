"""What only OpenCode 1 has: its messages, and how an export of them is rewritten."""
