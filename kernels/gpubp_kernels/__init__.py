"""The engines under gpubp: arrays in, arrays out. `contract` says what each of them does."""
