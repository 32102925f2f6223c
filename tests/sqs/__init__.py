"""Amazon SQS's API, tested with its real clients."""
