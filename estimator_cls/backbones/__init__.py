"""Networks: what is known of each, where its weights come from, and its chain of blocks.

`network.py` says what a record states, `families/` has a subclass of it for each family, and
`catalogue.py` lists those. No other code goes by a network's name or type.
"""
