"""Claude Code: its closed sessions, and its plugin.

format, attachments, tree       what a session file's lines mean, and which of them are sent
own_lines, metering             the lines that we add, and the usage that the host believes
files, compacting, grafting     compacting a closed file, and restoring it
sessions, running, persistence  finding a session, the process that has it open, and whether that saves it
plugin/                         the plugin. It calls the host's API, and Python decides
events, hook, call              what the plugin asks, who answers, and the session that a question is about
view                            an open conversation, as its file has it
due, cutting                    when to cut, and the cut
replacement, record, rows       what a cut hands the host: a text that quotes the older part, and the last step's rows
shelter                         how those stand in auto permission mode
stored_lists                    what a cut adds to the file, so that its archive can be made again
seen_files                      what the host forgets of files at a cut
commands, undoing               the plugin's commands
trimming, listings              moves what is unused out of view, and brings it with a prompt
evidence, fixed_part            what past sessions used, and what one session's fixed part is made of
usage, subscription             what was paid, and by whom
statusline, status_memo         the line under the prompt
host, plugin_copy, checks       `install`, `uninstall` and `doctor`, with `probe/` and `status_line_setting`
project                         which settings apply in a project
cli, wrapper, arguments         `better-compact claude`, and its `--run`
"""
