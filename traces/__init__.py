"""Holds manifest.toml, the list of public data sets. In a checkout, downloads are saved in this folder too."""
