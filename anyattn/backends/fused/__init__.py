"""What the backends on torch's own fused operators share."""
