"""Files: atomic writes, text, tensor files, result files and the run folder."""
