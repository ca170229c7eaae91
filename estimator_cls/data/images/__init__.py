"""One image: checking it, decoding it, preparing it for a network, and augmenting it."""
