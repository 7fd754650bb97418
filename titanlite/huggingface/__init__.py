"""Reads and writes models in the format of Hugging Face transformers.

To read, pretrained.py opens a model, adoption.py fits a run's config to it, and loading.py builds
it on one device. To write, export.py assembles a folder, with what source.py kept of the model that
the run began from. The other files each translate one part of a model: config_json.py its shape,
weights.py its tensors, and tokenizer_files.py its tokenizer.
"""
