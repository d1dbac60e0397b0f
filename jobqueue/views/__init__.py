"""Turn a snapshot of a cluster into HTML, a live widget or a line of progress."""
