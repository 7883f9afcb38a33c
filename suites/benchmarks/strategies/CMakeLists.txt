shardcheck_add_benchmark(strategies shardcheck::benchmark shardcheck::strategies)
