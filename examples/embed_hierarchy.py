"""Embed Python's exception classes in the hyperbolic plane, query them and plot them."""

import builtins

import pandas as pd

from manifoldnn import plot
from manifoldnn.tasks import embed_graph

exceptions = [
    value
    for value in vars(builtins).values()
    if isinstance(value, type) and issubclass(value, Exception)
]
pairs = {(cls.__name__, base.__name__) for cls in exceptions for base in cls.__bases__}
edges = pd.DataFrame(sorted(pairs), columns=["child", "parent"])

embeddings = embed_graph(edges, objective="hierarchy", dim=2, compare_flat=True, progress=False)
scores = embeddings.scores
print(f"MAP: {scores['map']:.2f} hyperbolic, {scores['flat_map']:.2f} Euclidean")
print(embeddings.find_nearest(["BrokenPipeError"], top=4))
plot.hierarchy(embeddings, title="Python's exceptions").savefig("exceptions.png")
