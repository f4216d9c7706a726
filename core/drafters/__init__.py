"""Sources of drafts. They choose which rows run, never a row's bits."""
