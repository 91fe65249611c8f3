"""What is done to the model through its compiled module: reading it, changing it and calling its methods."""
