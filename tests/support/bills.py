"""What the requests that a scripted server answered would cost, in fresh input tokens, at the usual prices."""

READ, WRITE, OUTPUT = 0.1, 1.25, 5


def bill(requests):
    usages = [request.usage for request in requests if request.usage]
    return sum(
        usage.input + usage.cache_read * (READ - 1) + usage.cache_write * (WRITE - 1) + usage.output * OUTPUT
        for usage in usages
    )


def billed(server, run):
    """The bill of `run()` alone, from a cold cache."""
    start = len(server.requests)
    server.cache.clear()
    run()
    return bill(server.requests[start:])
