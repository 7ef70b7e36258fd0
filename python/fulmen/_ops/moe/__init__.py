"""Mixture-of-experts layers on one device."""
