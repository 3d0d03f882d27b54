"""The files that SB3 writes, read without running code from them."""
