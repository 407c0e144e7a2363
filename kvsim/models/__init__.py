"""Describes a language model by its dimensions, which come from a preset or from a Hugging Face config.json.

Start with `config.find_model`. It returns a `Model`, which knows how many bytes of KV cache a token takes and how the
cache is divided into blocks.
"""
