"""From the user's request and evidence about the data to the recipe that a run follows."""
