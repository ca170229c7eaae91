"""How far a model and its data can be trusted: the audit, heat maps and the report."""
