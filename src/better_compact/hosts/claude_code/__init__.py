"""Claude Code: its closed sessions, and its plugin.

format, tree, meter   what a session file's lines mean, which of them are sent, and the usage that they record
files, sessions       compacting a closed file, and finding one
plugin/, hook         the plugin, and its calls of Python
timing, compaction,   the answers: when to cut, the cut, and /better-compact:status and the like
  commands
view, rows            an open session as its file has it, and the rows that the host's hook takes and gives
handover, record      which lines stay rows after a cut, and the message that quotes the rest
host, cli, wrapper    `install`, `better-compact claude`, and compaction on exit
"""
