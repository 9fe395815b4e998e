"""What pi and Oh My Pi have in common: the shim's commands and idle timer, and the child's answers to them."""
