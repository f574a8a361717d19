"""Free embeddings: one learned point per node, for hierarchies and for graph distances."""
