"""What only OpenCode 2 has: its messages, and how an export of them is rewritten."""
