"""JSON Schemas: their bounds, their rewriting for a grammar, and the check of a reply against them."""
