"""Loss modules of `flash_attn`."""
