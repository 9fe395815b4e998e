"""What surrounds a history on the wire: the request's body, and the provider's usage and refusals."""
