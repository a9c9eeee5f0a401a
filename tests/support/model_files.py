"""Copies of the test checkpoints, and the ways in which operators change them."""

import json
import shutil

import safetensors.torch

from support.checkpoints import checkpoint


def copy_of(name, folder):
    return shutil.copytree(checkpoint(name), folder)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def other_weights(file):
    """The bytes of another model with the same shapes."""
    tensors = safetensors.torch.load(file.read_bytes())
    return safetensors.torch.save({name: -2 * each for name, each in tensors.items()}, {"format": "pt"})


def replace_by_renaming(file, content):
    new = file.with_name("incoming")
    new.write_bytes(content)
    new.replace(file)


def overwrite_in_place(file, content):
    with file.open("r+b") as opened:
        opened.write(content)
