"""From a config to a finished run: the data's statistics, then a `Recipe`, then the core's specs."""
