"""Scores, and the pictures and pages that show them."""
