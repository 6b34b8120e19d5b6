"""Named as in `flash_attn`; these also run without Triton."""
