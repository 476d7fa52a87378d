"""Values of any format as cells of text, and the rules for reading a cell."""
