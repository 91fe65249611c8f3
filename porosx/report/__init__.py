"""What was lowered, what was not and why, as data and in each output format."""
