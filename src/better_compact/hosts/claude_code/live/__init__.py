"""What the plugin asks of Python while a session is open. Each call is one run of `better-compact claude --hook`.

The host's hook is handed rows: a line's role, text, calls and results. It hands back those to keep, and new ones.

    situation    what the plugin tells of the session
    view         the session file's lines for those rows, with all that the rows leave out
    terms        runs the ladder on that view
    compaction   answers the host's hook
    carrying     the nearest thing to the plan that rows can express
    rows         rows to lines, and lines to rows
    watch        when to compact between turns
    commands     /better-compact:status and /better-compact:preset
"""
