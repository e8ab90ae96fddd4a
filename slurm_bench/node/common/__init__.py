"""What several of the programs on the cluster use: files, commands, HTTP and faults."""
