"""Routers and admission rules: their contracts, and what they see."""
