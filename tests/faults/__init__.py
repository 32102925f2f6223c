"""Tests that the server loses no message under faults, upgrades and long runs."""
