"""From a config to a finished run. `pipeline.py` shows the steps."""
