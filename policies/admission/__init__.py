"""The built-in admission rules, one in each file. They use only the public contract, so any can be copied."""
