"""Which of a file's rows a stream lacks. `send` works that out on the sender's machine, the API for a page."""
