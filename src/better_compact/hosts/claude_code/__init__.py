"""Claude Code: its closed sessions, and its plugin.

format, tree               what a session file's lines mean, and which of them are sent
files, sessions            compacting a closed file, and finding one
plugin/                    the plugin. It calls the host's API, and Python decides
events, hook, call         what the plugin asks, who answers, and the session that a question is about
due, cutting               when to cut, and the cut
commands                   the plugin's commands, with `undoing` and `rewinding`
edits                      lets an edit run that only a cut has made the host refuse
view                       an open conversation, as its file has it
replacement, record, rows  what a cut hands the host: one text that quotes the older part, and rows for the last step
shelter                    how those stand in auto permission mode
trimming, listings         moves what is unused out of view, and brings it with a prompt
evidence, fixed_part       what past sessions used, and what one session's fixed part is made of
usage, statusline          what was paid, and the line under the prompt
host, plugin_copy, checks  `install`, `uninstall` and `doctor`, with `probe/` and `status_line_setting`
project                    which settings apply in a project
cli                        `better-compact claude`
"""
