"""Channels between machines: the HTTP server of a channel, and the backend that follows a URL."""
