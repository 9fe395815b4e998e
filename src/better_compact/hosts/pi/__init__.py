"""pi. Oh My Pi is a fork of it, and builds on this folder."""
