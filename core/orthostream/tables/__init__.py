"""`fit` of a finished table. A large one is learned from a sample, scored in parts, and the parts' sums merged.

`inputs` opens tables, files and folders, and `spark` a DataFrame, as `parts` that threads or executors work on.
`survey` completes the spec, `grouping` brings units and clusters together, and `fitting` does the rest.
"""
