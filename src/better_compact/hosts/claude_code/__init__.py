"""Claude Code: its closed sessions, and its plugin.

format, tree          what a session file's lines mean, and which of them are sent
files, sessions       compacting a closed file, and finding one
plugin/, hook         the plugin, and the answers to its calls: when to cut, the cut, and its commands
view                  an open session, as the plugin describes it and as its file has it
rows, record          what a cut hands the host: rows for the last step, and one message that quotes the rest
usage, statusline     what was paid, and the line under the prompt
host, cli             `install`, and `better-compact claude`
"""
