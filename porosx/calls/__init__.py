"""A model's calls: their structure and signature, binding to `forward`, and example inputs."""
