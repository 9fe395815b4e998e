"""Middleware for agent frameworks. Each is imported by its public name, such as `better_compact.langchain`."""
