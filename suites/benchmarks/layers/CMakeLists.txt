shardcheck_add_benchmark(layers shardcheck::strategies)
