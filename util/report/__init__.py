"""What people look at: a run's page, reconstructions and the plot of a comparison."""
