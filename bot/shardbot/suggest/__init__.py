"""`shardbot suggest`: finds an op's rules, writes them as a strategy, and shows it only once it has passed."""
