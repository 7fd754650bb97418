"""What a run reports: throughput, memory, the sinks that they go to, and profiles."""
