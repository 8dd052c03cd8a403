"""Progress bars: their state, and how the terminal shows them."""
