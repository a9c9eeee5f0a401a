"""All that is known before the weights load: files, dimensions and memory."""
