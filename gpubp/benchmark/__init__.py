"""Measuring speed: what `gpubp bench` and the races against other libraries share."""
