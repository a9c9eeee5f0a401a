"""`make sweep`: tries every decoder architecture in transformers, and rewrites the list in the manual.

With model types as arguments, it tries only those and leaves the manual alone.
"""

import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch
import transformers as hf
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from support.sweep.manual import write_list
from support.sweep.trial import Verdict, try_architecture

torch.set_num_threads(1)
hf.logging.set_verbosity_error()
hf.logging.disable_progress_bar()
verdicts = {}
# Llama 3.2 Vision has a family on the fused decoder, and tests of its own.
for model_type in sys.argv[1:] or [each for each in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if each != "mllama"]:
    with tempfile.TemporaryDirectory() as folder:
        try:
            verdicts[model_type] = try_architecture(model_type, Path(folder))
        except Exception as error:
            verdicts[model_type] = Verdict("wrong", f"it raises {error!r}")
    print(model_type, *verdicts[model_type], sep=" | ", flush=True)
counts = Counter(verdict.kind for verdict in verdicts.values())
print(dict(counts))
if counts["wrong"]:
    sys.exit(1)
if not sys.argv[1:]:
    write_list(verdicts)
