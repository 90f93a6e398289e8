"""Training, scoring and inspecting."""
