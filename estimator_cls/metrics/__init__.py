"""Each metric, interval and calibration once, and the rule from logits to a decision."""
