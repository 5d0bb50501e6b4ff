"""The laws of jumps and increments, and random measures built from them."""
