"""The formats that callers speak. Each reads a request, and writes replies, streams and errors."""
