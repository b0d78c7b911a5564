"""`l2-scanner demo`, and the helpers that it shares with the tests."""
