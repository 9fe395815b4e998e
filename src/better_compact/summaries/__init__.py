"""Has a side model summarize folded steps. Whatever the model does, the digest stays and the session is safe.

A host lends its model as a transport, which is any callable from a `SummaryRequest` to a `SummaryReply`:

    summarizer = Summarizer(transport, effort="low")
    session = Session(store, id, format, summarizer=summarizer)
    session.prepare(host)  # summaries are written in the background
    session.prepare(host, Reason.MANUAL, rewrite=Rewrite(), wait=120)  # waits for them, up to a deadline

`exchange` has the contract. A host that cannot be called, but can answer a list of requests, uses its `Relay`.
"""
