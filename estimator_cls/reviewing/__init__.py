"""The page on which a person labels photos and corrects labels."""
