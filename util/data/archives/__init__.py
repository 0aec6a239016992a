"""Files that hold many images: tar, zip, Parquet and .npz."""
