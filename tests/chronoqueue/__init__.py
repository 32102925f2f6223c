"""Tests of the ChronoQueue API that the server offers over gRPC and REST."""
