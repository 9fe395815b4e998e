"""Claude Code: its closed sessions, and its plugin.

format, tree, meter   what a session file's lines mean, which of them are sent, and the usage that they record
files, sessions       compacting a closed file, and finding one
plugin/, hook         the plugin, and Python's answers to it
view, rows            an open session as its file has it, and the rows that the host's hook takes and gives
host, cli, wrapper    `install`, `better-compact claude`, and compaction on exit
"""
