"""Choose what to quantise: calibrate, time each layer, and hold the model to its budget."""
