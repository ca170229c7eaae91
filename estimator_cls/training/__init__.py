"""From a config to a finished run: the data's statistics, then a `Plan`, then the core's specs."""
