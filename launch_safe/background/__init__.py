"""Background saves: a rank copies its tensors into a buffer, and a writer process does the rest."""
