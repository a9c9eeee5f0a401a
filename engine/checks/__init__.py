"""How an engine proves that it gives right answers, and how it is broken on purpose."""
