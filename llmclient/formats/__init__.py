"""The wire formats. Each file has one format's requests, its replies, and its other calls. None does I/O."""
