# The registry of public names. `__init__.py` imports each on first use, model files can store each
# estimator class, and `cli/methods.py` derives the values of `--method` from them.

from . import bounds as bounds
from . import distributed as distributed
from . import geometry as geometry
from . import plot as plot
from . import quality as quality
from . import singlecell as singlecell
from ._version import __version__ as __version__
from .decomposition.pca import PCA as PCA
from .decomposition.projection import RandomProjection as RandomProjection
from .decomposition.selector import ColumnSelector as ColumnSelector
from .io.models.format import load as load
from .io.models.format import save as save
from .io.vectors import load_vectors as load_vectors
from .io.vectors import save_vectors as save_vectors
from .layout.umap.objective import find_ab_params as find_ab_params
from .manifold.isomap import Isomap as Isomap
from .manifold.localmap import LocalMAP as LocalMAP
from .manifold.mds import ClassicalMDS as ClassicalMDS
from .manifold.pacmap import PaCMAP as PaCMAP
from .manifold.spectral import SpectralEmbedding as SpectralEmbedding
from .manifold.tsne import TSNE as TSNE
from .manifold.umap.aligned import AlignedUMAP as AlignedUMAP
from .manifold.umap.estimator import UMAP as UMAP
from .manifold.umap.functional import fuzzy_simplicial_set as fuzzy_simplicial_set
from .manifold.umap.functional import simplicial_set_embedding as simplicial_set_embedding
from .neural.autoencoders import VAE as VAE
from .neural.autoencoders import LinearAutoencoder as LinearAutoencoder
from .neural.parametric import ParametricUMAP as ParametricUMAP
from .search.neighbors import NeighborIndex as NeighborIndex
from .search.neighbors import NeighborsTransformer as NeighborsTransformer
from .search.neighbors import nearest_neighbors as nearest_neighbors
from .search.trees import KDTree as KDTree
from .search.trees import RPTree as RPTree
from .words.models import GloVe as GloVe
from .words.models import Word2Vec as Word2Vec
from .words.models import WordVectors as WordVectors

__all__: list[str]
