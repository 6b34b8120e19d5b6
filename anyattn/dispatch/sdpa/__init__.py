"""Serves the arguments of torch's `scaled_dot_product_attention`."""
