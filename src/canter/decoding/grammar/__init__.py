"""Constrained answers, through llguidance. Start at `compiler`. Nothing is imported here, so `trial` starts fast."""
