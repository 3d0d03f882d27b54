"""SB3 replay buffers, live or saved."""
