"""Train gensim's Poincaré model: python embedding_gensim.py PAIRS.npy POINTS.npy DIM EPOCHS.

gensim has no wheel for this project's Python, so `benchmarks.embedding` runs this file in another.
"""

import sys

import numpy as np
from gensim.models.poincare import PoincareModel

pairs_path, points_path, dim, epochs = sys.argv[1:]
pairs = np.load(pairs_path)
model = PoincareModel([(str(node), str(ancestor)) for node, ancestor in pairs], size=int(dim))
model.train(epochs=int(epochs))
np.save(points_path, model.kv[[str(node) for node in range(pairs.max() + 1)]])
