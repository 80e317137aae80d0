"""The parts of the CPU benchmark. Each is a function from `Settings` to rows of results."""
