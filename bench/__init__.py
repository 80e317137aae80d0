"""Races against other libraries. docs/benchmarking.md says how to run them."""
