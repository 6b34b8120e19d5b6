"""Descriptions of calls and batches. Nothing here knows a backend or a platform."""
