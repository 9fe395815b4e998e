"""What compaction did to a session, or would have done. Nothing here changes a session or the store."""
