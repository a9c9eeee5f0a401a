"""quantise.py MODEL FOLDER: writes an int8 copy with compressed-tensors, which vLLM's environment has."""

import sys

import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams
from transformers import AutoModelForCausalLM, AutoTokenizer

source, folder = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
apply_quantization_config(model, QuantizationConfig(config_groups={"W8A8": ["Linear"]}, ignore=["lm_head"]))
for layer in model.modules():
    if scheme := getattr(layer, "quantization_scheme", None):
        scale, _ = calculate_qparams(*layer.weight.detach().aminmax(dim=1, keepdim=True), scheme.weights)
        layer.weight_scale.data.copy_(scale)
compressor = ModelCompressor.from_pretrained_model(model)
compressor.compress_model(model)
model.save_pretrained(folder)
compressor.update_config(folder)
AutoTokenizer.from_pretrained(source).save_pretrained(folder)
