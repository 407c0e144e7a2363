"""Turns a Hugging Face config.json into a `Shape`.

Start with assemble.py, which goes through the model layer by layer. kinds.py says which kind each layer is, and
attention.py, recurrent.py and feed_forward.py read its parts. quantization.py gives each matrix its number format. All
of them read the config through `ConfigFields` in fields.py. Afterwards, unknown_fields.py refuses a config that has a
field about attention which none of them read.
"""
