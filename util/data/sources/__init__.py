"""Data sets as people keep them: folders, tables, archives, Parquet, arrays and packs."""

from .choices import Choices
from .dataset import DataSet, dataset_from_arrays
from .given import Images, given_images
from .labels import class_counts
from .opening import list_source, open_data, open_images
from .pack_writer import write_pack
from .samples import ArraySamples, Samples
from .splitting import hold_out, take_labels
from .tables import read_parents

__all__ = [
    "ArraySamples",
    "Choices",
    "DataSet",
    "Images",
    "Samples",
    "class_counts",
    "dataset_from_arrays",
    "given_images",
    "hold_out",
    "list_source",
    "open_data",
    "open_images",
    "read_parents",
    "take_labels",
    "write_pack",
]
