"""The built-in routers, one in each file. They use only the public contract, so any can be copied."""
