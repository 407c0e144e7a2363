"""The built-in policies, one file each. They use the public contract and nothing else."""
