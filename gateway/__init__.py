"""HTTP and the OpenAI wire format."""
