"""What comes in: readers of tables, the column layout, and observations as models see them."""
