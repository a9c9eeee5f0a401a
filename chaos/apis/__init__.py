"""How the client reads the APIs other than chat and completions."""
