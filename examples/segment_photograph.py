"""Segment a photograph by shifting its pixels to the modes of their colours.

The photograph is china.jpg, by danielbuechele (CC BY 2.0), as scikit-learn ships it.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_sample_image

import jaxgrad as jg

# The mean of each block of 5 by 5 pixels.
photograph = load_sample_image("china.jpg")[:425].reshape(85, 5, 128, 5, 3).mean(axis=(1, 3))
pixels = (photograph.reshape(-1, 3) / 255).astype(np.float32)

# A tenth of the pixels describes the density well enough, and all of them climb it.
shift = jg.mode_shift(pixels, pixels[::10], kernel="flat", bandwidth=0.1, trace=True)
print(f"{len(pixels):,} pixels end on {len(np.unique(shift.points.round(2), axis=0))} colours")

figure = plt.figure(figsize=(13, 3.8), layout="constrained")
for place, (title, colours) in enumerate({"photograph": pixels, "modes": shift.points}.items(), 1):
    ax = figure.add_subplot(1, 3, place, title=title, xticks=[], yticks=[])
    ax.imshow(colours.reshape(photograph.shape).clip(0, 1))
ax = jg.plot.shift(shift, pixels, ax=figure.add_subplot(1, 3, 3, projection="3d"))
ax.set(xlabel="red", ylabel="green", zlabel="blue")
plt.show()
