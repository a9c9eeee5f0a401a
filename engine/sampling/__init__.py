"""From logits to tokens: penalties, grammars and noise. Start with `sampler.py`.

It imports nothing else of the engine, so that another engine can sample in the same way.
"""
