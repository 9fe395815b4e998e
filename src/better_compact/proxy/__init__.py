"""A loopback proxy that compacts any agent's requests on their way to the provider.

server (one exchange) -> rewriter (what to send) -> conversations (whose request it is) -> Session
"""
