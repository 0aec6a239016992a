"""What people look at: a run's page, reconstructions and the plot of a comparison."""

from .page import write_report
from .runs import RUN_FILES

__all__ = ["RUN_FILES", "write_report"]
