"""Suites that test the millpond binary from outside. Run each from the repository's root:

BINARY=target/debug/millpond target/python/bin/python -m tests.clients
"""
