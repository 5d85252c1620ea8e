"""What every part shares: settings, the `Method` interface, tasks, batches and seeds."""
