"""Compress a photograph by keeping a few components of its 8×8 patches.

The photograph is by Flickr user danielbuechele, under CC BY 2.0. It ships with scikit-learn.

Writes image-compression.png in the current directory.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_sample_image

import eigenaxis as ea

photo = load_sample_image("china.jpg")[:424]
grid = photo.reshape(53, 8, 80, 8, 3).swapaxes(1, 2)
patches = grid.reshape(-1, 8 * 8 * 3)  # one row for each patch

figure, axes = plt.subplots(2, 3, figsize=(15, 7.5), layout="constrained")
for ax, count in zip(axes[0], (2, 8, 32), strict=True):
    model = ea.fit(patches, count)
    restored = model.reconstruct(patches).clip(0, 255)
    stored_count = count * len(patches) + model.components.size + model.mean.size
    decibels = 10 * np.log10(255**2 / np.mean((restored - patches) ** 2))
    title = (
        f"{count} components: {stored_count / photo.size:.0%} as many numbers, {decibels:.1f} dB"
    )
    print(title)
    ax.imshow(restored.reshape(grid.shape).swapaxes(1, 2).reshape(photo.shape) / 255)
    ax.set(title=title, xticks=[], yticks=[])

axes[1, 0].imshow(photo)
axes[1, 0].set(title="Original", xticks=[], yticks=[])
model.plot.images((8, 8, 3), ax=axes[1, 1])
model.plot.reconstruction_error(ax=axes[1, 2])
figure.savefig("image-compression.png")
