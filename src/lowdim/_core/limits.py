"""Upper limits on the size parameters that neither the data's shape nor a memory estimate bounds.

`docs/large-data.md` lists them for users.
"""

# Layout kernels keep several 16-lane vectors per component on the stack. At this limit they stay
# within the 512 KiB thread stack of some platforms.
MAX_LAYOUT_COMPONENTS = 1024

# The time to compile t-SNE's unrolled kernels rises from seconds here to many minutes at 1,024.
MAX_TSNE_COMPONENTS = 256

# Ten times the dimension of the largest published word vectors. Kernels keep one on the stack.
MAX_VECTOR_COMPONENTS = 10_000

# Epochs or iterations: 10,000 times the defaults, and few enough to store one value for each.
MAX_ITERATIONS = 10_000_000

# Negative samples per edge or pair. The papers use 2 to 20. The work per block, and so the delay
# before a KeyboardInterrupt is handled, grows in proportion.
MAX_NEGATIVE_SAMPLES = 1000

# Large enough for the idiom of a window that covers every sentence.
MAX_WINDOW = 1_000_000

# Above the core count of any single machine. Each thread allocates its own blocks of rows.
MAX_THREADS = 4096
