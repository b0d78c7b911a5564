"""Benchmarks and the soak. They make their own namespaces, and need root for real taps."""
