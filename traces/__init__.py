"""Holds the manifest of public data sets. In a checkout, downloads land here too."""
