"""Taking one operation through the providers. `run` has the theory. Nothing here knows a wire format."""
