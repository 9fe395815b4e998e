"""One-shot compaction to a hard budget, compatible with ochat's configuration."""
