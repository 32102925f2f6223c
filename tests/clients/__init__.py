"""Tests of the server with third-party STOMP clients, and of the examples."""
