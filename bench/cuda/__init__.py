"""Everything that needs a GPU, in runs of under 8 minutes: `checks`, `races`, `narrow-races`, `shapes`, `plans`."""
