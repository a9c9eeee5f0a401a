"""Connections, middleware and the writing of responses, whatever the API."""
