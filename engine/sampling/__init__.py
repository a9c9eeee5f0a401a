"""From logits to tokens: penalties, grammars and noise. Start with `sampler.py`."""
