"""Has a side model summarize folded steps. Whatever the model does, the digest stays and the session is safe.

A host lends its model as a transport, which is any callable from a `SummaryRequest` to a `SummaryReply`:

    summarizer = Summarizer(transport, effort="low")
    LiveSession(store, id, format, summarizer=summarizer)                  # in the background
    compact_once(store, conversation, policy, ..., summarizer=summarizer)  # waits, up to a deadline

`exchange` has the contract. A host that cannot be called, but can answer a list of requests, uses `relay.Relay`.
"""
