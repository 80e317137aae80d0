"""From data as users have it to a model that predicts in their terms. The command line is a thin layer over this."""
