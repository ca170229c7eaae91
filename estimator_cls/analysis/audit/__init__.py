"""What to fix in the data: wrong labels, copies and odd images."""
