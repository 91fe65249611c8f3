"""What every layer needs and that knows nothing of compiling."""

VERSION = "0.1.0"
