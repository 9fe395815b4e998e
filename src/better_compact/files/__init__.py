"""Session files: reading any of them, and compacting, backing up and restoring those that are closed.

    file = reading.read_session(path)       # detects the type; see `SessionFile` for all that it offers
    file.format, file.messages, file.session, file.project, file.model, file.time_of(message), file.recorded()
    rewriting.compact_file(store, path, FileOptions(aggressive=True))
    restoring.restore_file(store, path)

A host's type of file is `FILE_TYPE` in its `files` module. It is a subclass of one of these, from `reading`:

    LinesFile       JSON Lines, edited in place: give `recognises` and `live_lines` (see `MessageLines`)
    DocumentFile    one JSON value: give `recognises` and `key` (see `MessageDocument`)
    SessionFile     anything else. With `appends = True` the file is only ever added to, and has no backup

Types only turn lines into lines. Locks, archives, backups, verification and every write are done for them.
"""
